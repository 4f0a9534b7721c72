/* From an operand's type to code that has it as a constant. */
#ifndef SOFTDOT_CUDA_TYPES_CUH
#define SOFTDOT_CUDA_TYPES_CUH

#include <type_traits>

#include "cuda/kernels.cuh"

namespace sd {

template <softdot_dtype Type>
using type_constant = std::integral_constant<softdot_dtype, Type>;

/* Columns of the type table, as constants. */
template <softdot_dtype Type>
constexpr softdot_dtype element_of = sd_element_type(Type);
template <softdot_dtype Type>
constexpr bool is_unpacked = sd_is_unpacked(Type);
template <softdot_dtype Type>
constexpr int bits_of = sd_dtype_bits(Type);

/* These call `body` with the type as a constant. */
template <class Body>
SD_DEVICE void with_mx_type(softdot_dtype type, Body body) {
    switch (type) {
    case SOFTDOT_E4M3: body(type_constant<SOFTDOT_E4M3>{}); break;
    case SOFTDOT_E5M2: body(type_constant<SOFTDOT_E5M2>{}); break;
    case SOFTDOT_E3M2: body(type_constant<SOFTDOT_E3M2>{}); break;
    case SOFTDOT_E2M3: body(type_constant<SOFTDOT_E2M3>{}); break;
    case SOFTDOT_E2M1: body(type_constant<SOFTDOT_E2M1>{}); break;
    default: body(type_constant<SOFTDOT_INT8>{}); break;
    }
}

template <class Body>
SD_DEVICE void with_float_type(softdot_dtype type, Body body) {
    switch (type) {
    case SOFTDOT_F32: body(type_constant<SOFTDOT_F32>{}); break;
    case SOFTDOT_F16: body(type_constant<SOFTDOT_F16>{}); break;
    default: body(type_constant<SOFTDOT_BF16>{}); break;
    }
}

template <class Body>
SD_DEVICE void with_operand_type(softdot_dtype type, Body body) {
    if (sd_is_mx(type))
        with_mx_type(type, body);
    else
        with_float_type(type, body);
}

template <class Body>
SD_DEVICE void with_quantized_type(softdot_dtype type, Body body) {
    switch (type) {
    case SOFTDOT_E3M2_UNPACKED: body(type_constant<SOFTDOT_E3M2_UNPACKED>{}); break;
    case SOFTDOT_E2M3_UNPACKED: body(type_constant<SOFTDOT_E2M3_UNPACKED>{}); break;
    case SOFTDOT_E2M1_UNPACKED: body(type_constant<SOFTDOT_E2M1_UNPACKED>{}); break;
    case SOFTDOT_E2M1_GGUF: body(type_constant<SOFTDOT_E2M1_GGUF>{}); break;
    case SOFTDOT_NVFP4: body(type_constant<SOFTDOT_NVFP4>{}); break;
    default: with_mx_type(type, body); break;
    }
}

template <class Body>
SD_DEVICE void with_any_type(softdot_dtype type, Body body) {
    if (sd_is_quantized(type))
        with_quantized_type(type, body);
    else
        with_float_type(type, body);
}

/* On the host: the kernel that `pick` gives for the type. */
template <class Pick>
const void *pick_mx_type(softdot_dtype type, Pick pick) {
    switch (type) {
    case SOFTDOT_E4M3: return pick(type_constant<SOFTDOT_E4M3>{});
    case SOFTDOT_E5M2: return pick(type_constant<SOFTDOT_E5M2>{});
    case SOFTDOT_E3M2: return pick(type_constant<SOFTDOT_E3M2>{});
    case SOFTDOT_E2M3: return pick(type_constant<SOFTDOT_E2M3>{});
    case SOFTDOT_E2M1: return pick(type_constant<SOFTDOT_E2M1>{});
    default: return pick(type_constant<SOFTDOT_INT8>{});
    }
}

template <class Pick>
const void *pick_quantized_type(softdot_dtype type, Pick pick) {
    switch (type) {
    case SOFTDOT_E3M2_UNPACKED: return pick(type_constant<SOFTDOT_E3M2_UNPACKED>{});
    case SOFTDOT_E2M3_UNPACKED: return pick(type_constant<SOFTDOT_E2M3_UNPACKED>{});
    case SOFTDOT_E2M1_UNPACKED: return pick(type_constant<SOFTDOT_E2M1_UNPACKED>{});
    case SOFTDOT_E2M1_GGUF: return pick(type_constant<SOFTDOT_E2M1_GGUF>{});
    case SOFTDOT_NVFP4: return pick(type_constant<SOFTDOT_NVFP4>{});
    default: return pick_mx_type(type, pick);
    }
}

} // namespace sd

#endif
