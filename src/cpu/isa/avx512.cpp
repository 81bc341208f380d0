#ifdef __x86_64__
#define LATENTIA_ISA avx512
#define LATENTIA_FEATURES "avx512f,avx512bw,fma"
#include "cpu/isa/avx512.h"

#include "cpu/simd/table.h"

const latentia::cpu::Routines& latentia::cpu::avx512_routines() { return avx512::kRoutines; }
#endif
