#ifdef __x86_64__
#define LATENTIA_ISA avx2
#define LATENTIA_FEATURES "avx2,fma,f16c"
#include "cpu/isa/avx2.h"

#include "cpu/simd/table.h"

const latentia::cpu::Routines& latentia::cpu::avx2_routines() { return avx2::kRoutines; }
#endif
