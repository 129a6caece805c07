// The one file that needs the SYCL compiler: it queues the eight kernels.
#include "kernels/decode.h"
#include "kernels/prefill.h"
#include "kernels/store.h"
#include "runtime/refusal.h"

namespace hexinfer::xpu {
namespace {

template <typename Kernel, typename Job>
void submit(void* address, const Job& job) {
  sycl::queue& queue = *static_cast<sycl::queue*>(address);
  require(queue.is_in_order(), "The SYCL kernels need an in-order queue, as torch's streams are.");
  try {
    queue.submit([&](sycl::handler& handler) {
      const Kernel kernel(job, handler);
      handler.parallel_for(kernel.range(), kernel);
    });
  } catch (const sycl::exception& error) {
    refuse("A SYCL kernel could not start (", error.what(),
           "). Run with --attention-backend triton_attn.");
  }
}

template <int kWidth>
void attend(void* queue, const AttendJob& job) {
  if (!Split::takes_all(job)) submit<Prefill<kWidth>>(queue, job);
  submit<Decode<kWidth>>(queue, job);
  submit<Merge>(queue, job);
}

}  // namespace

std::int64_t scratch_floats(Heads heads, int sequences, int processors) {
  std::int64_t runs = 0;
  for (int queries = 1; queries <= sequences; ++queries)
    runs = std::max(runs, std::int64_t(queries) * runs_for(heads, queries, processors));
  return runs * heads.count * record_floats(heads);
}

void launch(void* queue, const StoreJob& job) {
  if (job.tokens > 0) submit<Store>(queue, job);
}

void launch(void* queue, const AttendJob& job) {
  if (job.tokens == 0 || job.sequences == 0) return;
  if (job.heads.size <= 64) return attend<64>(queue, job);
  if (job.heads.size <= 128) return attend<128>(queue, job);
  attend<kMaxHeadSize>(queue, job);
}

}  // namespace hexinfer::xpu
