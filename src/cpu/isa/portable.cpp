#define LATENTIA_ISA portable
#include "cpu/isa/portable.h"

#include "cpu/simd/table.h"

const latentia::cpu::Routines& latentia::cpu::portable_routines() { return portable::kRoutines; }
