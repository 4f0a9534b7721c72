/* Operands that are packed as bf16, for AVX512-BF16 and for AMX.
 *
 * Both multiply pairs of neighbours along K, so a pair is the unit of both layouts:
 *
 *     a strip   [row][BF16_PITCH] pairs
 *     a panel   [pair along K][BF16_COLUMNS] pairs
 *
 * Both are padded with zeros to a whole block along K. Rows past the patch may hold anything, since
 * no value slows these instructions and those sums are never used. */
#ifndef SOFTDOT_CPU_SCALED_DOT_BF16_H
#define SOFTDOT_CPU_SCALED_DOT_BF16_H

#include "cpu/simd/vector.h"

#define BF16_DEPTH SD_DEEPEST_SLICE
#define BF16_PITCH (BF16_DEPTH / 2 + VL) /* one line more spreads the rows over the L1 sets */
#define BF16_COLUMNS (2 * VL)

typedef uint32_t bf16_pair;

/* All of such a microkernel but its register tile. */
sd_microkernel sd_bf16_packing(void);

#endif
