/* A kernel that is never launched. It is built like all the others, so its attributes tell which
 * code the driver has loaded for them, and how large a cluster the current context can run. */
#include "cuda/kernels.cuh"

namespace sd {
namespace {

__global__ void __launch_bounds__(SD_PROBE_THREADS(SD_HOPPER)) probe() {}

} // namespace
} // namespace sd

const void *sd_probe_kernel(void) {
    return sd::address_of(sd::probe);
}
