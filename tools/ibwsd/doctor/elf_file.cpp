#include "tools/ibwsd/doctor/elf_file.hpp"

#include <gnu/lib-names.h>
#include <link.h>

#include <climits>
#include <cstring>

// The linker's name for this program's own header.
extern "C" const ElfW(Ehdr) __ehdr_start;

namespace ibwsd::doctor {
namespace {

// After one failure the stream stays failed, and gives zeroes.
template <typename T>
T read_at(std::istream& file, uint64_t offset) {
  T value{};
  file.seekg(static_cast<std::streamoff>(offset))
      .read(reinterpret_cast<char*>(&value), sizeof value);
  return file ? value : T{};
}

std::string string_at(std::istream& file, uint64_t offset) {
  std::string text;
  file.seekg(static_cast<std::streamoff>(offset));
  for (char letter = 0; text.size() < PATH_MAX && file.get(letter) && letter != '\0';) {
    text += letter;
  }
  return text;
}

std::string loader_of(std::istream& file, const ElfW(Ehdr) & header) {
  for (size_t index = 0; index < header.e_phnum; ++index) {
    const auto segment = read_at<ElfW(Phdr)>(file, header.e_phoff + index * header.e_phentsize);
    if (segment.p_type == PT_INTERP) {
      return string_at(file, segment.p_offset);
    }
  }
  return "";
}

// Stripping leaves these.
bool has_go_section(std::istream& file, const ElfW(Ehdr) & header) {
  const auto section = [&](size_t index) {
    return read_at<ElfW(Shdr)>(file, header.e_shoff + index * header.e_shentsize);
  };
  const uint64_t names = section(header.e_shstrndx).sh_offset;
  for (size_t index = 0; index < header.e_shnum && file; ++index) {
    const std::string name = string_at(file, names + section(index).sh_name);
    if (name == ".go.buildinfo" || name == ".note.go.buildid") {
      return true;
    }
  }
  return false;
}

}  // namespace

Result<ElfFile> ElfFile::read(std::istream& file) {
  const auto header = read_at<ElfW(Ehdr)>(file, 0);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) {
    return make_error(ENOEXEC, "is neither an ELF program nor a script that starts with #!");
  }
  const ElfW(Ehdr)& own = __ehdr_start;
  if (header.e_ident[EI_CLASS] != own.e_ident[EI_CLASS] ||
      header.e_ident[EI_DATA] != own.e_ident[EI_DATA] || header.e_machine != own.e_machine) {
    return ElfFile{};
  }
  std::string loader = loader_of(file, header);
  if (!file || (header.e_type != ET_EXEC && header.e_type != ET_DYN)) {
    return make_error(ENOEXEC, "is an ELF file, but damaged or no program");
  }
  return ElfFile{.native = true, .loader = std::move(loader), .go = has_go_section(file, header)};
}

std::string_view native_loader() {
  return LD_SO;
}

}  // namespace ibwsd::doctor
