// Prints the ISAs that this processor is offered.
#include <cstdio>

#include "runtime/dispatch.h"

int main() {
  for (const hexinfer::Kernels* kernels : hexinfer::usable_kernels()) std::puts(kernels->name);
}
