list(APPEND host_sources dual/expanded.cpp dual/steps.cpp)
list(APPEND hopper_sources dual/expanded_bf16.cu dual/expanded_fp16.cu dual/project_hopper.cu)
list(APPEND portable_sources dual/project.cu dual/rows.cu)
# bf16 and cp.async need PTX for Ampere.
set_property(SOURCE dual/project.cu APPEND PROPERTY COMPILE_OPTIONS -gencode=arch=compute_80,code=compute_80)
