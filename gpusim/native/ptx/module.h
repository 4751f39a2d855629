// The top level of a PTX module: where its functions are, and its variables.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ptx/cubin.h"
#include "ptx/program.h"
#include "ptx/tokens.h"

namespace gpusim {

class Module {
 public:
  Module(const void* image, int device);
  Module(const Module&) = delete;  // the tokens point into the text
  ~Module();

  // The file and line that a piece of the text was compiled from.
  std::string source_of(std::string_view statement) const;

  Cubin cubin;
  std::vector<Token> tokens;
  int device;
  int architecture = 0;
  bool is_architecture_specific = false;  // as sm_90a, which runs on no later GPU
  std::map<Token, size_t> functions;      // the token after `.entry` or `.func`
  std::map<Token, Declaration> shared_variables;
  std::map<Token, void*> global_variables;

 private:
  void read_function(Cursor& cursor);
  void read_global_variable(Cursor& cursor);
};

// Decodes one kernel, with the functions that it calls inlined.
Program translate(const Module& module, const std::string& kernel);

}  // namespace gpusim
