// Every formula, for one element, in the arithmetic type W.
// gpu_ewc/_backends/formulas.py holds the same ones under the same names, and documents them.
// A reference is a column that the formula writes. A return value is a term of a sum.
#define EWC_INLINE __device__ __forceinline__
#define EWC_FORMULA template <class W> EWC_INLINE

namespace ewc {

EWC_FORMULA W pull(W params, W fisher, W anchor, W strength) {
  return strength * fisher * (params - anchor);
}

EWC_FORMULA W moving_average(W fisher, W gradients, W alpha, W beta) {
  const W smallest_normal = sizeof(W) == 4 ? 1.17549435e-38 : 2.2250738585072014e-308;
  const W average = alpha * fisher + beta * (gradients * gradients);
  return isfinite(average) ? (average < smallest_normal ? W(0) : average) : fisher;
}

EWC_FORMULA W share(W estimate, W fisher) {
  const W total = fisher + estimate;
  return total == 0 ? total : estimate / total;
}

EWC_FORMULA void fisher_step(W, W gradients, W& fisher, W, W, W alpha, W beta) {
  fisher = moving_average(fisher, gradients, alpha, beta);
}

EWC_FORMULA void streaming_step(W params, W& gradients, W& fisher, W anchor, W strength, W alpha,
                                W beta) {
  fisher = moving_average(fisher, gradients, alpha, beta);
  gradients += pull(params, fisher, anchor, strength);
}

EWC_FORMULA void held_step(W params, W& gradients, W& fisher, W anchor, W held, W strength,
                           W alpha, W beta) {
  fisher = moving_average(fisher, gradients, alpha, beta);
  gradients += pull(params, held, anchor, strength);
}

EWC_FORMULA void add_gradient(W params, W& gradients, W fisher, W anchor, W strength) {
  gradients += pull(params, fisher, anchor, strength);
}

EWC_FORMULA void gradient(W params, W& result, W fisher, W anchor, W strength) {
  result = pull(params, fisher, anchor, strength);
}

EWC_FORMULA W penalty(W params, W fisher, W anchor) {
  const W distance = params - anchor;
  return fisher * distance * distance;
}

EWC_FORMULA void add_square(W sample, W& total, W& carry) {
  const W term = sample * sample - carry;
  const W new_total = total + term;
  carry = (new_total - total) - term;
  total = new_total;
}

EWC_FORMULA void scale(W& values, W multiplier) { values *= multiplier; }

EWC_FORMULA void merge_online(W& estimate, W fisher, W decay) { estimate += decay * fisher; }

EWC_FORMULA W merge_constant(W estimate, W weights, W fisher, W anchor) {
  const W distance = weights - anchor;
  return fisher * share(estimate, fisher) * distance * distance;
}

EWC_FORMULA void merge_separate(W& estimate, W& weights, W fisher, W anchor) {
  const W w = share(estimate, fisher);
  if (w != 1) weights = anchor + w * (weights - anchor);
  estimate += fisher;
}

EWC_FORMULA W unless_fisher(W values) { return values < 0 ? values : values - values; }

EWC_FORMULA W unless_finite(W values) { return isfinite(values) ? W(0) : W(1); }

}  // namespace ewc
