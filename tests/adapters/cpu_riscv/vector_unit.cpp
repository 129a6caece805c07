// Usage: vector_unit HAS_V VTYPE VLENB CPUINFO
// Prints what those readings amount to, for boards that the emulator cannot be.
#include <iostream>

#include "runtime/riscv.h"

int main(int, char** arguments) {
  const auto number = [&](int place) { return std::stoull(arguments[place]); };
  const auto unit = hexinfer::vector_unit({number(1) != 0, number(2), number(3), arguments[4]});
  std::cout << unit.bits << (unit.draft ? " draft" : "") << (unit.zvfh ? " zvfh" : "")
            << (unit.zvfbfmin ? " zvfbfmin" : "");
}
