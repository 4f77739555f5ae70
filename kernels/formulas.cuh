// Every formula, for one element, in the arithmetic type W.
// gpu_ewc/_ops/formulas.py holds the same ones under the same names, and documents them.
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

EWC_FORMULA W proximal(W params, W gradients, W fisher, W anchor, W scale, W strength, W rate,
                       W decay) {
  const W stiffness = rate * fisher;
  const W extra = pull(params, fisher, anchor, strength) - stiffness * decay * params;
  return (gradients + scale * extra) / (1 + stiffness);
}

EWC_FORMULA void adam(W& params, W gradients, W& mean, W& square, W shrink, W w1, W b2, W w2,
                      W rate, W eps) {
  mean += w1 * (gradients - mean);
  square = b2 * square + w2 * (gradients * gradients);
  params = params * shrink - rate * mean / (sqrt(square) + eps);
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

EWC_FORMULA void add_proximal(W params, W& gradients, W fisher, W anchor, W scale, W strength,
                              W rate, W decay) {
  gradients = proximal(params, gradients, fisher, anchor, scale, strength, rate, decay);
}

EWC_FORMULA void redamp(W, W& gradients, W fisher, W, W before, W after) {
  gradients *= (1 + before * fisher) / (1 + after * fisher);
}

EWC_FORMULA void streaming_proximal(W params, W& gradients, W& fisher, W anchor, W scale,
                                    W strength, W rate, W decay, W alpha, W beta) {
  fisher = moving_average(fisher, gradients, alpha, beta);
  gradients = proximal(params, gradients, fisher, anchor, scale, strength, rate, decay);
}

EWC_FORMULA void held_proximal(W params, W& gradients, W& fisher, W anchor, W held, W scale,
                               W strength, W rate, W decay, W alpha, W beta) {
  fisher = moving_average(fisher, gradients, alpha, beta);
  gradients = proximal(params, gradients, held, anchor, scale, strength, rate, decay);
}

EWC_FORMULA void adamw(W& params, W gradients, W& mean, W& square, W sign, W shrink, W w1, W b2,
                       W w2, W rate, W eps) {
  adam(params, sign * gradients, mean, square, shrink, w1, b2, w2, rate, eps);
}

EWC_FORMULA void protected_adamw(W& params, W gradients, W& mean, W& square, W fisher, W anchor,
                                 W sign, W shrink, W w1, W b2, W w2, W rate, W eps, W strength) {
  gradients = sign * gradients + pull(params, fisher, anchor, strength);
  adam(params, gradients, mean, square, shrink, w1, b2, w2, rate, eps);
}

EWC_FORMULA void gradient_in_place(W& params, W fisher, W anchor, W strength) {
  params = pull(params, fisher, anchor, strength);
}

EWC_FORMULA void gradient(W params, W& result, W fisher, W anchor, W strength) {
  result = pull(params, fisher, anchor, strength);
}

EWC_FORMULA W penalty(W params, W fisher, W anchor) {
  const W distance = params - anchor;
  return fisher * distance * distance;
}

EWC_FORMULA W squared_distance(W params, W, W anchor) {
  return (params - anchor) * (params - anchor);
}

EWC_FORMULA W importance(W, W fisher, W) { return fisher; }

EWC_FORMULA W unless_finite(W values) { return isfinite(values) ? W(0) : W(-1); }

EWC_FORMULA W unless_fisher(W values) { return values < 0 ? values : unless_finite(values); }

EWC_FORMULA W first_square(W a, W& mean) { return unless_finite(mean = a * a); }

EWC_FORMULA W next_square(W a, W& mean, W weight) {
  return unless_finite(mean += weight * (a * a - mean));
}

EWC_FORMULA W first_four_squares(W a, W b, W c, W d, W& mean, W quarter) {
  return unless_finite(mean = quarter * ((a * a + b * b) + (c * c + d * d)));
}

EWC_FORMULA W next_four_squares(W a, W b, W c, W d, W& mean, W quarter, W weight) {
  return unless_finite(mean += weight * (quarter * ((a * a + b * b) + (c * c + d * d)) - mean));
}

EWC_FORMULA void join_means(W recent, W& mean, W& carry, W weight) {
  const W term = weight * (recent - mean) - carry, total = mean + term;
  carry = (total - mean) - term;
  mean = total;
}

EWC_FORMULA W scale(W& values, W multiplier) { return unless_finite(values *= multiplier); }

EWC_FORMULA W copy_anchor(W weights, W& new_anchor) { return unless_finite(new_anchor = weights); }

EWC_FORMULA W first_task(W estimate, W weights, W& new_fisher, W& new_anchor) {
  return unless_fisher(new_fisher = estimate) + unless_finite(new_anchor = weights);
}

EWC_FORMULA W online_task(W estimate, W weights, W& new_fisher, W& new_anchor, W fisher, W decay) {
  new_fisher = decay * fisher + estimate;
  return unless_fisher(estimate) + unless_finite(new_anchor = weights) + unless_finite(new_fisher);
}

EWC_FORMULA W separate_task(W estimate, W weights, W& new_fisher, W& new_anchor, W fisher,
                            W anchor) {
  const W w = share(estimate, fisher);
  new_fisher = fisher + estimate;
  new_anchor = w == 1 ? weights : anchor + w * (weights - anchor);
  return unless_fisher(estimate) + unless_finite(new_anchor) + unless_finite(new_fisher);
}

EWC_FORMULA W separate_constant(W estimate, W weights, W fisher, W anchor) {
  const W distance = weights - anchor;
  return fisher * share(estimate, fisher) * distance * distance;
}

EWC_FORMULA void hold(W& fisher, W& held, W decay, W weight) {
  held = fisher == 0 ? held : decay * held + weight * fisher;
  fisher = 0;
}

EWC_FORMULA W check_hold(W fisher, W held) { return unless_finite(held + fisher); }

EWC_FORMULA W check_fisher(W values) { return unless_fisher(values); }

EWC_FORMULA W check_finite(W values) { return unless_finite(values); }

}  // namespace ewc
