#include "preload/libc_redirects.hpp"

#include <gnu/lib-names.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "preload/interposer_lookup.hpp"
#include "preload/real.hpp"

namespace ibwsd {
namespace {

using Kind = LibcRedirects::Redirect::Kind;

constinit std::atomic<const LibcRedirects*> installed_redirects = nullptr;

bool is_function(const LoadedObject::Symbol& symbol) {
  return ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF;
}

void store(const LoadedObject& object, LoadedObject::Address& slot, LoadedObject::Address value) {
  if (const LoadedObject::WriteAccess access(object, std::as_writable_bytes(std::span(&slot, 1)));
      access) {
    std::atomic_ref(slot).store(value);
  }
}

}  // namespace

void* next_definition(const char* name) {
  const auto in_libc = [&]() -> void* {
    const LibcRedirects* redirects = LibcRedirects::installed();
    const auto* redirect = redirects != nullptr ? redirects->find(name) : nullptr;
    const bool found = redirect != nullptr && redirects->libc_is_next(&installed_redirects, name);
    return found ? reinterpret_cast<void*>(redirect->original) : nullptr;
  };
  if (void* original = in_libc()) {
    return original;
  }
  void* const next = dlsym(RTLD_NEXT, name);
  // Another thread may have installed the redirects meanwhile.
  void* const original = in_libc();
  return original != nullptr ? original : next;
}

const LibcRedirects* LibcRedirects::installed() {
  return installed_redirects;
}

void LibcRedirects::install() {
  std::vector<LoadedObject> objects = LoadedObject::all();
  const auto index_of = [&](auto predicate) {
    return static_cast<size_t>(std::ranges::find_if(objects, predicate) - objects.begin());
  };
  const size_t self = index_of([](const auto& one) { return one.contains(&installed_redirects); });
  const size_t libc = index_of([](const auto& one) { return one.is_named(LIBC_SO); });
  if (self >= libc || libc == objects.size()) {
    return;
  }
  std::unique_ptr<LibcRedirects> made(new LibcRedirects(std::move(objects), self, libc));
  const std::vector<const LoadedObject*> interposers = made->list_interposers();
  const LibcRedirects& redirects = *made;
  installed_redirects = made.release();
  for (const LoadedObject* interposer : interposers) {
    redirects.keep_originals_for(*interposer);
  }
  redirects.change_symbols();
}

LibcRedirects::LibcRedirects(std::vector<LoadedObject> objects, size_t self, size_t libc)
    : objects_(std::move(objects)), self_(objects_[self]), libc_(objects_[libc]) {
  add_aliases(list_hooked());
  // An interposer with a dlsym of its own finds libc's functions in a way that cannot be followed.
  for (const LoadedObject& object : after(self_)) {
    if (object.find("dlsym") != nullptr) {
      const std::vector<Redirect> all = redirects_;
      for (const Redirect& one : all) {
        if (defines(object, one)) {
          std::erase_if(redirects_, [&](auto& other) { return other.original == one.original; });
        }
      }
    }
  }
}

bool LibcRedirects::defines(const LoadedObject& object, const Redirect& redirect) const {
  return redirect.kind == Kind::kExported && object.find(name_of(redirect)) != nullptr;
}

// Every function that both this library and libc export, in each of libc's versions.
std::vector<LibcRedirects::Redirect> LibcRedirects::list_hooked() const {
  const std::span<const LoadedObject::Symbol> exports = self_.symbols();
  std::vector<Redirect> hooked;
  hooked.reserve(exports.size());
  for (const LoadedObject::Symbol& ours : exports) {
    const char* name = self_.name_of(ours);
    for (LoadedObject::Symbol& theirs : libc_.candidates(name)) {
      if (is_function(ours) && is_function(theirs) &&
          std::strcmp(libc_.name_of(theirs), name) == 0) {
        hooked.push_back(
            {&theirs, libc_.address_of(theirs), self_.address_of(ours), Kind::kExported});
      }
    }
  }
  std::ranges::sort(hooked, {}, &Redirect::original);
  return hooked;
}

void LibcRedirects::add_aliases(std::span<const Redirect> hooked) {
  redirects_.reserve(2 * hooked.size());
  redirects_.assign(hooked.begin(), hooked.end());
  for (LoadedObject::Symbol& symbol : libc_.symbols()) {
    const Address address = libc_.address_of(symbol);
    const std::span same(std::ranges::lower_bound(hooked, address, {}, &Redirect::original),
                         std::ranges::upper_bound(hooked, address, {}, &Redirect::original));
    if (!same.empty() && is_function(symbol) &&
        std::ranges::count(same, &symbol, &Redirect::symbol) == 0) {
      redirects_.push_back({&symbol, address, same[0].hook, Kind::kAlias});
    }
  }
  std::ranges::sort(redirects_, {}, &Redirect::original);
}

// With the libraries that they need.
std::vector<const LoadedObject*> LibcRedirects::list_interposers() const {
  std::vector<const LoadedObject*> found;
  for (const LoadedObject& object : after(self_)) {
    if (object.find("dlsym") != nullptr ||
        std::ranges::any_of(redirects_, [&](auto& one) { return defines(object, one); })) {
      found.push_back(&object);
    }
  }
  for (size_t done = 0; done < found.size(); ++done) {
    for (const LoadedObject& object : objects_) {
      if (&object > &self_ && &object != &libc_ && found[done]->needs(object) &&
          std::ranges::count(found, &object) == 0) {
        found.push_back(&object);
      }
    }
  }
  return found;
}

void LibcRedirects::keep_originals_for(const LoadedObject& interposer) const {
  interposer.each_import([&](const char* name, Address& slot) {
    if (const void* lookup = lookup_for_interposers(name)) {
      store(interposer, slot, reinterpret_cast<Address>(lookup));
      return;
    }
    // A call to an alias is bound when it is first made, which would be too late.
    const Redirect* redirect = find(name);
    if (redirect != nullptr && redirect->kind == Kind::kAlias &&
        libc_is_next(&installed_redirects, name)) {
      store(interposer, slot, redirect->original);
    }
  });
}

void LibcRedirects::change_symbols() const {
  if (const LoadedObject::WriteAccess access(libc_, std::as_writable_bytes(libc_.symbols()));
      access) {
    for (const Redirect& redirect : redirects_) {
      libc_.set_address(*redirect.symbol, redirect.hook);
    }
  }
}

const LibcRedirects::Redirect* LibcRedirects::find(const char* name, const char* version) const {
  const LoadedObject::Symbol* symbol = libc_.find(name, version);
  const auto found = symbol != nullptr ? std::ranges::find(redirects_, symbol, &Redirect::symbol)
                                       : redirects_.end();
  return found != redirects_.end() ? &*found : nullptr;
}

bool LibcRedirects::libc_is_next(const void* caller, const char* name, const char* version) const {
  const std::span searched(&self_, &libc_);
  const auto from = std::ranges::find_if(searched, [&](auto& one) { return one.contains(caller); });
  return from != searched.end() && std::ranges::none_of(after(*from), [&](auto& one) {
           return one.find(name, version) != nullptr;
         });
}

}  // namespace ibwsd
