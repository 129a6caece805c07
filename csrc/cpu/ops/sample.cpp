// The sampling op: a task for each row of logits.
#include "ops/ops.h"

namespace hexinfer {
namespace {

class Sample final : public Op {
 public:
  Sample(const Kernels& isa, const Tensor& logits, NamedTensors settings, NamedTensors results,
         Index vocabulary)
      : Op(isa),
        settings_(std::move(settings)),
        results_(std::move(results)),
        logits_("logits", logits),
        vocabulary_(vocabulary) {
    require(vocabulary > 0 && vocabulary <= logits_.columns, "vocabulary must be from 1 to ",
            logits_.columns, ", not ", vocabulary, ".");
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    logits_.must_hold(shape.samples);
    schedule.need_private(kernels.sample_work(logits_.columns) * kFloat);
    schedule.add(this, 0, shape.samples);
  }

  void run(int, Index row, const Worker& worker) override {
    const Index first_edit = edit_starts_.index(row, edit_tokens_.size + 1);
    const Index edits = edit_counts_.index(row, edit_tokens_.size - first_edit + 1);
    for (Index i = first_edit; i < first_edit + edits; ++i) edit_tokens_.index(i, logits_.columns);
    const SampleArgs args = {
        .logits = logits_[row],
        .width = logits_.columns,
        .vocabulary = vocabulary_,
        .temperature = temperature_[row],
        .top_p = top_p_[row],
        .min_p = min_p_[row],
        .uniform = uniform_[row],
        .top_k = top_k_[row],
        .listed = listed_.index(row, std::min(vocabulary_, top_tokens_.columns) + 1, -1),
        .target = target_.index(row, logits_.columns, -1),
        .mask = masked_[row] ? masks_[row] : nullptr,
        .edits = edits,
        .edit_tokens = edit_tokens_.data + first_edit,
        .edit_penalties = edit_penalties_.data + first_edit,
        .edit_biases = edit_biases_.data + first_edit,
        .token = &tokens_[row],
        .rank = &ranks_[row],
        .top_tokens = top_tokens_[row],
        .logprob = &logprobs_[row],
        .top_logprobs = top_logprobs_[row],
    };
    kernels.sample(args, worker.floats());
  }

 private:
  using Integers = Vector<std::int32_t>;
  using Floats = Vector<float>;

  template <typename T>
  Vector<T> per_row(const NamedTensors& tensors, const char* name) const {
    return {name, named(tensors, name), logits_.rows};
  }

  const NamedTensors settings_, results_;
  const Matrix<float> logits_;
  const Index vocabulary_;

  const Floats temperature_ = per_row<float>(settings_, "temperature");
  const Floats top_p_ = per_row<float>(settings_, "top_p");
  const Floats min_p_ = per_row<float>(settings_, "min_p");
  const Floats uniform_ = per_row<float>(settings_, "uniform");
  const Integers top_k_ = per_row<std::int32_t>(settings_, "top_k");
  const Integers listed_ = per_row<std::int32_t>(settings_, "logprobs");
  const Integers target_ = per_row<std::int32_t>(settings_, "target");
  const Integers masked_ = per_row<std::int32_t>(settings_, "masked");
  const Integers edit_starts_ = per_row<std::int32_t>(settings_, "edit_starts");
  const Integers edit_counts_ = per_row<std::int32_t>(settings_, "edit_counts");
  const Integers edit_tokens_{"edit_tokens", named(settings_, "edit_tokens")};
  const Floats edit_penalties_{"edit_penalties", named(settings_, "edit_penalties"),
                               edit_tokens_.size};
  const Floats edit_biases_{"edit_biases", named(settings_, "edit_biases"), edit_tokens_.size};
  const Matrix<std::int32_t> masks_{"masks", named(settings_, "masks"),
                                    ceil_div(logits_.columns, 32), logits_.rows};

  const Integers tokens_ = per_row<std::int32_t>(results_, "tokens");
  const Integers ranks_ = per_row<std::int32_t>(results_, "ranks");
  const Floats logprobs_ = per_row<float>(results_, "logprobs");
  const Matrix<std::int32_t> top_tokens_{"top_tokens", named(results_, "top_tokens"), kAnySize,
                                         logits_.rows};
  const Matrix<float> top_logprobs_{"top_logprobs", named(results_, "top_logprobs"),
                                    top_tokens_.columns, logits_.rows};
};

}  // namespace

std::shared_ptr<Op> bind_sample(const Kernels& isa, const Tensor& logits,
                                const NamedTensors& settings, const NamedTensors& results,
                                Index vocabulary) {
  return std::make_shared<Sample>(isa, logits, settings, results, vocabulary);
}

}  // namespace hexinfer
