// A queue on the SYCL CPU device, in place of the stream that torch would give. For ctypes.
#include <atomic>
#include <optional>
#include <sycl/sycl.hpp>

namespace graphs = sycl::ext::oneapi::experimental;
using Graph = graphs::command_graph<graphs::graph_state::executable>;

namespace {
std::optional<graphs::command_graph<>> recording;
std::atomic<bool> held;
}  // namespace

extern "C" {

sycl::queue* open_queue(bool in_order) try {
  if (!in_order) return new sycl::queue(sycl::cpu_selector_v);
  return new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
} catch (const sycl::exception&) {
  return nullptr;
}

void finish(sycl::queue* queue) { queue->wait_and_throw(); }

// Nothing queued after this starts before `release`.
void hold(sycl::queue* queue) {
  held = true;
  queue->submit([](sycl::handler& handler) { handler.host_task([] { held.wait(true); }); });
}

void release(sycl::queue*) {
  held = false;
  held.notify_all();
}

void begin_graph(sycl::queue* queue) {
  recording.emplace(queue->get_context(), queue->get_device()).begin_recording(*queue);
}

Graph* end_graph(sycl::queue*) {
  recording->end_recording();
  Graph* graph = new Graph(recording->finalize());
  recording.reset();
  return graph;
}

void replay(sycl::queue* queue, Graph* graph) { queue->ext_oneapi_graph(*graph); }
}
