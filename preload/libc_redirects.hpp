#pragma once

#include <span>
#include <vector>

#include "preload/loaded_object.hpp"

namespace ibwsd {

// Points libc's own dynamic symbols at the hooks. Preloading alone misses every look-up that starts
// at libc: those of a library loaded with RTLD_DEEPBIND, and dlsym on libc's handle.
//
// An *interposer* is a library between this one and libc that defines a hooked function. The hooks
// call it, so it must go on finding libc's own functions, and so must the libraries that it needs.
class LibcRedirects {
 public:
  using Address = LoadedObject::Address;

  struct Redirect {
    enum class Kind {
      kExported,  // The hook has the same name.
      kAlias,     // Another name of a hooked function, such as __write.
    };

    LoadedObject::Symbol* symbol;
    Address original;
    Address hook;
    Kind kind;
  };

  // Null before install(), and for good if the library does not come before libc.
  static const LibcRedirects* installed();
  static void install();

  // With no version, the default one.
  const Redirect* find(const char* name, const char* version = nullptr) const;
  // Whether a look-up with RTLD_NEXT by the code at `caller` ends at libc.
  bool libc_is_next(const void* caller, const char* name, const char* version = nullptr) const;

 private:
  LibcRedirects(std::vector<LoadedObject> objects, size_t self, size_t libc);

  // The objects between `first` and libc.
  std::span<const LoadedObject> after(const LoadedObject& first) const {
    return {&first + 1, &libc_};
  }
  const char* name_of(const Redirect& redirect) const { return libc_.name_of(*redirect.symbol); }
  bool defines(const LoadedObject& object, const Redirect& redirect) const;
  std::vector<Redirect> list_hooked() const;
  void add_aliases(std::span<const Redirect> hooked);
  std::vector<const LoadedObject*> list_interposers() const;
  void keep_originals_for(const LoadedObject& interposer) const;
  void change_symbols() const;

  // Only those up to libc are certain to stay loaded after install().
  std::vector<LoadedObject> objects_;
  const LoadedObject& self_;
  const LoadedObject& libc_;
  std::vector<Redirect> redirects_;  // In the order of the original addresses.
};

}  // namespace ibwsd
