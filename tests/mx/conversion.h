/* Runs one conversion on the target, and checks it bit for bit. */
#ifndef SOFTDOT_TESTS_MX_CONVERSION_H
#define SOFTDOT_TESTS_MX_CONVERSION_H

#include "tests/mx/operand.h"

void quantize_into(array *x, operand *q, int rounding, bool keep_tensor_scale);
operand quantized(array *x, softdot_dtype dtype, layout l, int rounding);
array dequantized(operand *q, softdot_dtype dtype, layout l);

/* The last two, with the result freed. */
void check_quantize(array *x, softdot_dtype dtype, layout l, int rounding);
void check_dequantize(operand *q, softdot_dtype dtype, layout l);

#endif
