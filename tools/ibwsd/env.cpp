#include <algorithm>
#include <cxxopts.hpp>
#include <iostream>

#include "provider/support/settings.hpp"
#include "tools/ibwsd/commands.hpp"

namespace ibwsd {
namespace {

void print_markdown() {
  std::cout << R"(# Settings

ibwsd reads these variables when a process makes its first TCP socket. An empty one counts as unset.
A bad value gives one warning, with the legal range, and the default is used. `ibwsd env` shows the
values in force; `ibwsd env --markdown` writes this page.

| Variable | Default | Legal values | Meaning |
|---|---|---|---|
)";
  for (const SettingRow& row : setting_rows()) {
    std::cout << "| `" << row.name << "` | "
              << (*row.default_value != '\0' ? row.default_value : "none") << " | " << row.legal()
              << " | " << row.help << " |\n";
  }
}

void print_values() {
  std::vector<BadSetting> bad;
  read_settings(bad);
  for (const BadSetting& setting : bad) {
    complain(0, "warning: " + setting.message);
  }
  for (const SettingRow& row : setting_rows()) {
    const char* given = std::getenv(row.name);
    const bool is_set = given != nullptr && *given != '\0' &&
                        std::none_of(bad.begin(), bad.end(), [&](const BadSetting& setting) {
                          return setting.name == row.name;
                        });
    std::cout << "# " << row.help << "\n# Legal: " << row.legal()
              << ". Default: " << (*row.default_value != '\0' ? row.default_value : "none") << ".\n"
              << row.name << '=' << (is_set ? given : row.default_value) << "\n\n";
  }
}

}  // namespace

int env_command(Arguments arguments) {
  cxxopts::Options options("ibwsd env", "Shows the IBWSD_* settings and the values in force.");
  options.add_options()                            //
      ("markdown", "Write the reference, env.md")  //
      ("h,help", "Show this text");
  const auto given = options.parse(static_cast<int>(arguments.size()), arguments.data());
  if (!given.unmatched().empty()) {
    return complain(kUsageError, "env takes no argument, but got " + given.unmatched().front());
  }
  if (given.count("help") > 0) {
    std::cout << options.help();
  } else if (given.count("markdown") > 0) {
    print_markdown();
  } else {
    print_values();
  }
  return 0;
}

}  // namespace ibwsd
