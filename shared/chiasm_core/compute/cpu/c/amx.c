// Asks Linux for permission to use AMX, and configures its tile registers.
#include "amx.h"

#if HAS_AMX
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };  // since Linux 5.16

static int allowed;

static void ask(void) { allowed = !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA); }

int uses_amx(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, ask);
  return allowed;
}
#else
int uses_amx(void) { return 0; }
#endif

void amx_begin(int shallow) {
  static const struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes[] = {
      {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}},
      {1, {0}, {64, 64, 64, 64, 64, 32, 64, 64}, {16, 16, 8, 8, 16, 16, 16, 16}},
  };
  AMX("ldtilecfg %0", "m"(shapes[shallow]));
}
