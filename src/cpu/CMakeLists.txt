find_package(OpenMP REQUIRED COMPONENTS CXX)

# No file gets -m flags: see isa/target.h. The x86 files are empty on other processors.
add_library(latentia_cpu OBJECT
  append_kv.cpp
  attend.cpp
  backend.cpp
  q8/convert.cpp
  dense.cpp
  dual_path.cpp
  head_product.cpp
  logits.cpp
  merge.cpp
  operands.cpp
  rows.cpp
  run.cpp
  schedule.cpp
  slots.cpp
  sparse.cpp
  isa/amx.cpp
  isa/avx2.cpp
  isa/avx512.cpp
  isa/avx512_bf16.cpp
  isa/portable.cpp
  q8/kernels.cpp
  q8/run.cpp
  q8/isa/avx2.cpp
  q8/isa/avx512.cpp
  q8/isa/avx512_bf16.cpp
  q8/isa/avx512_vnni.cpp
  q8/isa/avx_vnni.cpp
  q8/isa/portable.cpp)
# A rotation rounds as a GPU's does.
set_source_files_properties(append_kv.cpp slots.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_link_libraries(latentia_cpu PUBLIC latentia_internal OpenMP::OpenMP_CXX)
# Changes no value. It lets the compiler vectorise loops that choose between floats, such as the FP8 encoder's.
target_compile_options(latentia_cpu PRIVATE -fno-trapping-math)
