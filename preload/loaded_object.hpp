#pragma once

#include <link.h>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace ibwsd {

// The dynamic tables of the program or of one of its shared libraries, as they lie in memory.
class LoadedObject {
 public:
  using Symbol = ElfW(Sym);
  using Address = ElfW(Addr);

  // In the order of loading, which for those loaded at start-up is the order of symbol look-up.
  static std::vector<LoadedObject> all();
  // It allocates nothing, and does not wait for a dlopen or dlclose that is under way.
  static std::optional<LoadedObject> containing(const void* address);

  bool contains(const void* address) const { return segment_at(address) != nullptr; }
  // Whether `name`, as a DT_NEEDED entry has it, means this object.
  bool is_named(std::string_view name) const;
  bool needs(const LoadedObject& other) const;

  std::span<Symbol> symbols() const;
  const char* name_of(const Symbol& symbol) const { return strings_ + symbol.st_name; }
  Address address_of(const Symbol& symbol) const { return base_ + symbol.st_value; }
  // A few symbols, among which are all that have this name.
  std::span<Symbol> candidates(const char* name) const;
  // The definition that dlsym, or with a version dlvsym, would take from this object.
  const Symbol* find(const char* name, const char* version = nullptr) const;
  // Later look-ups of one of this object's symbols give `address`. It must be writable.
  void set_address(Symbol& symbol, Address address) const;

  // Calls `visit(name, slot)` for each word that the loader fills with the address of a symbol.
  template <typename Visit>
  void each_import(Visit visit) const {
    for (const std::span<const Relocation> table : {data_relocations_, call_relocations_}) {
      for (const Relocation& relocation : table) {
        if (Address* slot = slot_of(relocation)) {
          visit(name_of(symbols_[ELF64_R_SYM(relocation.r_info)]), *slot);
        }
      }
    }
  }

  // Makes some of the object's pages writable for as long as it lives. False if that is refused.
  class WriteAccess {
   public:
    WriteAccess(const LoadedObject& object, std::span<std::byte> bytes);
    WriteAccess(const WriteAccess&) = delete;
    ~WriteAccess();
    explicit operator bool() const { return granted_; }

   private:
    std::span<std::byte> pages_;
    int protection_;
    bool granted_;
  };

 private:
  using Segment = ElfW(Phdr);
  using Relocation = ElfW(Rela);

  explicit LoadedObject(const dl_phdr_info& info);

  const Segment* segment_at(const void* address) const;
  int protection_at(const void* address) const;
  Address* slot_of(const Relocation& relocation) const;
  bool matches(const Symbol& symbol, const char* name, const char* version) const;
  const char* version_name(unsigned index) const;

  Address base_;
  const char* path_;
  std::span<const Segment> segments_;
  std::span<const ElfW(Dyn)> dynamic_;
  Symbol* symbols_ = nullptr;
  const char* strings_ = nullptr;
  const char* soname_ = "";
  const uint32_t* gnu_hash_ = nullptr;
  const uint32_t* sysv_hash_ = nullptr;
  const ElfW(Half) * versions_ = nullptr;
  const ElfW(Verdef) * version_definitions_ = nullptr;
  std::span<const Relocation> data_relocations_;
  std::span<const Relocation> call_relocations_;
};

}  // namespace ibwsd
