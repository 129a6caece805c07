// A QEMU plugin that reports what a one-threaded guest executes between two calls of getppid: the
// number of instructions or, given the argument trace=on, each one's bytes.
#include <cstdint>
#include <cstdio>
#include <string>

// Version 1 of QEMU's plugin interface, for which Debian ships no header.
extern "C" {
using Id = std::uint64_t;
using Word = std::uint64_t;
struct Block;
struct Instruction;
int qemu_plugin_version = 1;
void qemu_plugin_register_vcpu_tb_trans_cb(Id, void (*)(Id, Block*));
void qemu_plugin_register_vcpu_syscall_cb(Id, void (*)(Id, unsigned, std::int64_t, Word, Word, Word,
                                                       Word, Word, Word, Word, Word));
void qemu_plugin_register_vcpu_tb_exec_inline(Block*, int operation, void* counter, Word amount);
void qemu_plugin_register_vcpu_tb_exec_cb(Block*, void (*)(unsigned, void*), int flags, void*);
std::size_t qemu_plugin_tb_n_insns(const Block*);
Instruction* qemu_plugin_tb_get_insn(const Block*, std::size_t);
const std::uint8_t* qemu_plugin_insn_data(const Instruction*);
std::size_t qemu_plugin_insn_size(const Instruction*);
}

namespace {

constexpr std::int64_t kGetppid = 173;
Word executed = 0;
bool measuring = false;

void count(Id, Block* block) {
  qemu_plugin_register_vcpu_tb_exec_inline(block, 0, &executed, qemu_plugin_tb_n_insns(block));
}

void trace(Id, Block* block) {
  auto* listing = new std::string;  // lives as long as the emulator does
  for (std::size_t i = 0; i < qemu_plugin_tb_n_insns(block); ++i) {
    const Instruction* instruction = qemu_plugin_tb_get_insn(block, i);
    for (std::size_t byte = 0; byte < qemu_plugin_insn_size(instruction); ++byte)
      *listing += std::to_string(qemu_plugin_insn_data(instruction)[byte]) + ' ';
    *listing += '\n';
  }
  const auto print = [](unsigned, void* text) {
    if (measuring) std::fputs(static_cast<std::string*>(text)->c_str(), stdout);
  };
  qemu_plugin_register_vcpu_tb_exec_cb(block, print, 0, listing);
}

void mark(Id, unsigned, std::int64_t call, Word, Word, Word, Word, Word, Word, Word, Word) {
  if (call != kGetppid) return;
  if (measuring && executed) std::printf("%lu\n", executed);
  std::fflush(stdout);
  measuring = !measuring;
  executed = 0;
}

}  // namespace

extern "C" int qemu_plugin_install(Id id, const void*, int arguments, char**) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, arguments ? trace : count);
  qemu_plugin_register_vcpu_syscall_cb(id, mark);
  return 0;
}
