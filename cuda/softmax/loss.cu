/* The steps that a loss takes once for each row. A thread takes one item. */
#include "backends/loss/rows.h"
#include "cuda/kernels.cuh"
#include "cuda/ptx.cuh"

namespace sd {
namespace {

__global__ void __launch_bounds__(SD_ITEM_THREADS)
    loss_rows(const __grid_constant__ sd_loss_args a,
              const __grid_constant__ sd_softmax_options o) {
    const int64_t item = int64_t{blockIdx.x} * SD_ITEM_THREADS + threadIdx.x;
    wait_for_previous_kernel();
    if (item < sd_loss_items(&a.p, &a.loss))
        sd_run_loss_item({&a.p, &o, item}, &a.loss);
}

} // namespace
} // namespace sd

const void *sd_loss_rows_kernel(void) {
    return sd::address_of(sd::loss_rows);
}
