// Grants the permission to use tiles, unless DENY_TILES is set. From then on, a tile instruction
// that the processor traps is decoded and emulated, so the installed machine code can run anywhere.
#include "linux.h"

#include <asm/prctl.h>
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include "tiles.h"

namespace {

constexpr int kTileData = 18;
bool permitted;

// By their numbers in an instruction.
constexpr int kRegisters[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
enum Prefix { kNone, k66, kF3, kF2 };

// Returns the instruction's length, or 0 if it is not one that the kernels use. It is a three-byte
// VEX prefix, an opcode and a ModRM byte. A SIB byte and a displacement of zero may follow.
int emulate(const uint8_t* code, const greg_t* registers) {
  if (code[0] != 0xc4 || (code[1] & 0x1f) != 2) return 0;
  const int high_base = ~code[1] >> 2 & 8, high_index = ~code[1] >> 3 & 8;
  const int third = ~code[2] >> 3 & 15, prefix = code[2] & 3, opcode = code[3];
  const int mod = code[4] >> 6, tile = code[4] >> 3 & 7, rm = code[4] & 7;
  const auto is = [&](Prefix p, int o) { return prefix == p && opcode == o; };
  if (mod == 3) {
    if (is(kF2, 0x49))
      emulate_tilezero(tile);
    else if (is(kF3, 0x5c))
      emulate_tdpbf16ps(tile, rm, third);
    else if (is(kF3, 0x5e))
      emulate_tdpbsud(tile, rm, third);
    else
      return 0;
    return 5;
  }
  const bool has_sib = rm == 4;
  const int length = 5 + has_sib + mod, base = has_sib ? code[5] & 7 : rm;
  if (mod == 2 || (mod == 0 && base == 5) || (mod == 1 && code[length - 1])) return 0;
  void* address = reinterpret_cast<void*>(registers[kRegisters[high_base | base]]);
  const int index = has_sib ? high_index | (code[5] >> 3 & 7) : 4;
  const ptrdiff_t stride = index == 4 ? 0 : registers[kRegisters[index]] << (code[5] >> 6);
  if (is(kNone, 0x49))
    emulate_ldtilecfg(address);
  else if (is(k66, 0x49))
    emulate_sttilecfg(address);
  else if (has_sib && (is(kF2, 0x4b) || is(k66, 0x4b)))
    emulate_tileloadd(tile, address, stride);
  else if (has_sib && is(kF3, 0x4b))
    emulate_tilestored(tile, address, stride);
  else
    return 0;
  return length;
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const greg_t start = registers[REG_RIP];
  while (const int length = emulate(reinterpret_cast<uint8_t*>(registers[REG_RIP]), registers))
    registers[REG_RIP] += length;
  if (registers[REG_RIP] == start) signal(SIGILL, SIG_DFL);
}

}  // namespace

bool tiles_are_permitted() { return permitted; }

extern "C" long syscall(long number, ...) {
  long a[6];
  va_list list;
  va_start(list, number);
  for (long& argument : a) argument = va_arg(list, long);
  va_end(list);
  const bool requests = number == SYS_arch_prctl && a[0] == ARCH_REQ_XCOMP_PERM;
  if (requests && getenv("DENY_TILES")) return errno = EPERM, -1;

  // Real tiles need the real permission.
  static const auto real = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  const long result = real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
  if (requests && a[1] == kTileData) {
    struct sigaction action {};
    action.sa_sigaction = on_illegal_instruction, action.sa_flags = SA_SIGINFO;
    permitted = true;
    return sigaction(SIGILL, &action, nullptr);
  }
  if (number == SYS_arch_prctl && a[0] == ARCH_GET_XCOMP_PERM && permitted) {
    *reinterpret_cast<uint64_t*>(a[1]) |= 1 << kTileData;
    return 0;
  }
  return result;
}
