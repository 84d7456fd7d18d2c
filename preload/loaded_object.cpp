#include "preload/loaded_object.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

namespace ibwsd {
namespace {

#if defined(__x86_64__)
constexpr std::array<unsigned, 3> kAddressRelocations{R_X86_64_JUMP_SLOT, R_X86_64_GLOB_DAT,
                                                      R_X86_64_64};
#elif defined(__aarch64__)
constexpr std::array<unsigned, 3> kAddressRelocations{R_AARCH64_JUMP_SLOT, R_AARCH64_GLOB_DAT,
                                                      R_AARCH64_ABS64};
#else
#error "the relocation types of this processor are not listed"
#endif

// In a symbol's version index: the version is not the symbol's default.
constexpr unsigned kHiddenVersion = 0x8000;

uintptr_t page_start(uintptr_t address) {
  return address & -static_cast<uintptr_t>(getpagesize());
}

// A DT_GNU_HASH table. The symbols of one bucket are adjacent, and the last has an odd hash word.
class GnuHash {
 public:
  explicit GnuHash(const uint32_t* table)
      : first_hashed_(table[1]), buckets_(table + 4 + 2 * size_t{table[2]}, table[0]) {}

  size_t symbol_count() const {
    const uint32_t last_bucket = buckets_.empty() ? 0 : std::ranges::max(buckets_);
    return last_bucket == 0 ? first_hashed_ : end_of_bucket(last_bucket);
  }
  // The first index and the count of the symbols that may have this name.
  std::pair<size_t, size_t> candidates(std::string_view name) const {
    uint32_t hash = 5381;
    for (const char letter : name) {
      hash = hash * 33 + static_cast<unsigned char>(letter);
    }
    const uint32_t first = buckets_.empty() ? 0 : buckets_[hash % buckets_.size()];
    return {first, first == 0 ? 0 : end_of_bucket(first) - first};
  }

 private:
  size_t end_of_bucket(size_t index) const {
    const uint32_t* words = buckets_.data() + buckets_.size();
    while (words[index - first_hashed_] % 2 == 0) {
      ++index;
    }
    return index + 1;
  }

  uint32_t first_hashed_;
  std::span<const uint32_t> buckets_;
};

}  // namespace

std::vector<LoadedObject> LoadedObject::all() {
  // Nothing may throw under the loader's lock, so the room is made beforehand.
  size_t count = 0;
  dl_iterate_phdr([](dl_phdr_info*, size_t, void* sum) { return ++*static_cast<size_t*>(sum), 0; },
                  &count);
  std::vector<LoadedObject> objects;
  objects.reserve(count);
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* into) {
        auto& found = *static_cast<std::vector<LoadedObject>*>(into);
        found.push_back(LoadedObject(*info));
        return found.size() == found.capacity() ? 1 : 0;
      },
      &objects);
  return objects;
}

std::optional<LoadedObject> LoadedObject::containing(const void* address) {
  struct Search {
    const void* address;
    std::optional<LoadedObject> found;
  } search{address};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* argument) {
        auto& [wanted, found] = *static_cast<Search*>(argument);
        if (const LoadedObject object(*info); object.contains(wanted)) {
          found = object;
        }
        return found ? 1 : 0;
      },
      &search);
  return search.found;
}

LoadedObject::LoadedObject(const dl_phdr_info& info)
    : base_(info.dlpi_addr), path_(info.dlpi_name), segments_(info.dlpi_phdr, info.dlpi_phnum) {
  if (const auto segment = std::ranges::find(segments_, PT_DYNAMIC, &Segment::p_type);
      segment != segments_.end()) {
    dynamic_ = {reinterpret_cast<const ElfW(Dyn)*>(base_ + segment->p_vaddr),
                segment->p_memsz / sizeof(ElfW(Dyn))};
    dynamic_ = {dynamic_.begin(), std::ranges::find(dynamic_, DT_NULL, &ElfW(Dyn)::d_tag)};
  }
  const auto value = [&](ElfW(Sxword) tag) -> Address {
    const auto entry = std::ranges::find(dynamic_, tag, &ElfW(Dyn)::d_tag);
    return entry != dynamic_.end() ? entry->d_un.d_val : 0;
  };
  // The loader adds the base to some entries, and to none of a read-only dynamic section.
  const auto table = [&](ElfW(Sxword) tag) {
    const Address address = value(tag);
    return reinterpret_cast<void*>(address == 0 || address >= base_ ? address : base_ + address);
  };
  const auto relocations = [&](ElfW(Sxword) tag, ElfW(Sxword) size_tag) {
    return std::span(static_cast<const Relocation*>(table(tag)),
                     value(tag) != 0 ? value(size_tag) / sizeof(Relocation) : 0);
  };
  symbols_ = static_cast<Symbol*>(table(DT_SYMTAB));
  strings_ = static_cast<const char*>(table(DT_STRTAB));
  soname_ = strings_ != nullptr ? strings_ + value(DT_SONAME) : "";
  gnu_hash_ = static_cast<const uint32_t*>(table(DT_GNU_HASH));
  sysv_hash_ = static_cast<const uint32_t*>(table(DT_HASH));
  versions_ = static_cast<const ElfW(Half)*>(table(DT_VERSYM));
  version_definitions_ = static_cast<const ElfW(Verdef)*>(table(DT_VERDEF));
  call_relocations_ = relocations(DT_JMPREL, DT_PLTRELSZ);
  // The relative ones come first. They are the great majority, and name no symbol.
  const std::span data = relocations(DT_RELA, DT_RELASZ);
  data_relocations_ = data.subspan(std::min(value(DT_RELACOUNT), data.size()));
}

bool LoadedObject::is_named(std::string_view name) const {
  const std::string_view path = path_;
  return name == soname_ || name == path || name == path.substr(path.rfind('/') + 1);
}

bool LoadedObject::needs(const LoadedObject& other) const {
  return std::any_of(dynamic_.begin(), dynamic_.end(), [&](const ElfW(Dyn) & entry) {
    return entry.d_tag == DT_NEEDED && other.is_named(strings_ + entry.d_un.d_val);
  });
}

std::span<LoadedObject::Symbol> LoadedObject::symbols() const {
  if (gnu_hash_ != nullptr) {
    return {symbols_, GnuHash(gnu_hash_).symbol_count()};
  }
  return {symbols_, sysv_hash_ != nullptr ? sysv_hash_[1] : 0};
}

std::span<LoadedObject::Symbol> LoadedObject::candidates(const char* name) const {
  if (gnu_hash_ == nullptr) {
    return symbols();
  }
  const auto [first, count] = GnuHash(gnu_hash_).candidates(name);
  return {symbols_ + first, count};
}

const LoadedObject::Symbol* LoadedObject::find(const char* name, const char* version) const {
  for (const Symbol& symbol : candidates(name)) {
    if (matches(symbol, name, version)) {
      return &symbol;
    }
  }
  return nullptr;
}

bool LoadedObject::matches(const Symbol& symbol, const char* name, const char* version) const {
  if (symbol.st_shndx == SHN_UNDEF || std::strcmp(name_of(symbol), name) != 0) {
    return false;
  }
  if (versions_ == nullptr) {
    return true;
  }
  const unsigned index = versions_[&symbol - symbols_];
  return version == nullptr ? (index & kHiddenVersion) == 0
                            : std::strcmp(version_name(index & ~kHiddenVersion), version) == 0;
}

const char* LoadedObject::version_name(unsigned index) const {
  for (const auto* at = reinterpret_cast<const std::byte*>(version_definitions_); at != nullptr;) {
    const auto& definition = *reinterpret_cast<const ElfW(Verdef)*>(at);
    if (definition.vd_ndx == index) {
      return strings_ + reinterpret_cast<const ElfW(Verdaux)*>(at + definition.vd_aux)->vda_name;
    }
    at = definition.vd_next != 0 ? at + definition.vd_next : nullptr;
  }
  return "";
}

// The loader adds the base again, so an address below this object wraps around twice.
void LoadedObject::set_address(Symbol& symbol, Address address) const {
  std::atomic_ref(symbol.st_value).store(address - base_);
}

LoadedObject::Address* LoadedObject::slot_of(const Relocation& relocation) const {
  const bool holds_address =
      std::ranges::count(kAddressRelocations, ELF64_R_TYPE(relocation.r_info)) != 0 &&
      relocation.r_addend == 0 && relocation.r_offset % alignof(Address) == 0;
  return holds_address ? reinterpret_cast<Address*>(base_ + relocation.r_offset) : nullptr;
}

const LoadedObject::Segment* LoadedObject::segment_at(const void* address) const {
  const Address offset = reinterpret_cast<Address>(address) - base_;
  const auto found = std::ranges::find_if(segments_, [&](const Segment& segment) {
    return segment.p_type == PT_LOAD && offset - segment.p_vaddr < segment.p_memsz;
  });
  return found != segments_.end() ? &*found : nullptr;
}

int LoadedObject::protection_at(const void* address) const {
  // The loader protects only the pages that end within the RELRO segment.
  if (const auto relro = std::ranges::find(segments_, PT_GNU_RELRO, &Segment::p_type);
      relro != segments_.end()) {
    const Address start = base_ + relro->p_vaddr;
    const auto at = reinterpret_cast<Address>(address);
    if (at >= page_start(start) && at < page_start(start + relro->p_memsz)) {
      return PROT_READ;
    }
  }
  const unsigned flags = segment_at(address)->p_flags;
  return PROT_READ | ((flags & PF_W) != 0 ? PROT_WRITE : 0) | ((flags & PF_X) != 0 ? PROT_EXEC : 0);
}

// Pages that also hold code stay executable, since a policy may forbid making them so again.
LoadedObject::WriteAccess::WriteAccess(const LoadedObject& object, std::span<std::byte> bytes)
    : pages_(reinterpret_cast<std::byte*>(page_start(reinterpret_cast<uintptr_t>(bytes.data()))),
             bytes.data() + bytes.size()),
      protection_(object.protection_at(bytes.data())),
      granted_((protection_ & PROT_WRITE) != 0 ||
               mprotect(pages_.data(), pages_.size(), protection_ | PROT_WRITE) == 0) {}

LoadedObject::WriteAccess::~WriteAccess() {
  if (granted_ && (protection_ & PROT_WRITE) == 0) {
    mprotect(pages_.data(), pages_.size(), protection_);
  }
}

}  // namespace ibwsd
