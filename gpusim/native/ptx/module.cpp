#include "ptx/module.h"

#include <algorithm>
#include <cstring>

#include "fault.h"
#include "machine/allocations.h"
#include "ptx/line_table.h"

namespace gpusim {

Module::Module(const void* image, int device)
    : cubin(read_cubin(image)), tokens(tokenise(cubin.ptx)), device(device) {
  for (Cursor cursor(tokens, 0); !cursor.at_end();) {
    const Token word = cursor.next();
    if (word == ".target") {
      const Token target = cursor.next();
      architecture = std::atoi(target.data() + std::strlen("sm_"));
      is_architecture_specific = target.ends_with('a');
    } else if (word == ".entry" || word == ".func") {
      read_function(cursor);
    } else if (word == ".shared") {
      const Declaration declared = read_declaration(cursor);
      shared_variables[declared.name] = declared;
    } else if (word == ".global" || word == ".const") {
      read_global_variable(cursor);
    }
  }
}

Module::~Module() {
  for (const auto& [name, address] : global_variables) release(address);
}

std::string Module::source_of(std::string_view statement) const {
  const int line = 1 + std::count(cubin.ptx.data(), statement.data(), '\n');
  const std::string source =
      source_of_ptx_line(cubin.ptx_line_table, cubin.source_line_table, line);
  return source.empty() ? "line " + std::to_string(line) + " of the PTX" : source;
}

void Module::read_function(Cursor& cursor) {
  const size_t start = cursor.position;
  if (cursor.accept("(")) cursor.skip_past(")");  // the result
  const Token name = cursor.next();
  while (cursor.peek() != "{" && cursor.peek() != ";") cursor.next();
  if (cursor.accept(";")) return;  // only declared
  cursor.skip_braces();
  functions[name] = start;
}

void Module::read_global_variable(Cursor& cursor) {
  const Declaration declared = read_declaration(cursor);
  std::string bytes;
  if (cursor.accept("=")) {
    while (cursor.peek() != ";") {
      if (cursor.accept("{") || cursor.accept("}") || cursor.accept(",")) continue;
      const uint64_t value = cursor.number();
      bytes.append(reinterpret_cast<const char*>(&value), declared.element_bytes);
    }
  }
  bytes.resize(std::max<size_t>({bytes.size(), declared.bytes, 1}));
  void* address = allocate(bytes.size(), device);
  std::memcpy(address, bytes.data(), bytes.size());
  global_variables[declared.name] = address;
}

}  // namespace gpusim
