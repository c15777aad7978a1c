// Declares the bridge's custom ops and their helpers. Paddle aborts on a list of outputs that is
// not in place, so each count of outputs is an op type of its own.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "paddle/tensors.h"

namespace bridge {

void define_engine_op(std::string name, int output_count, bool has_state);

// Returns the id by which an engine op refers to this caller. The id does not keep it alive.
int attach(const std::shared_ptr<Caller>& caller);

void define_autograd_op(const std::string& name, int output_count);

// Keeps the first Predictor from registering this op again, which Paddle would warn about.
void mark_registered(const std::string& name);

// Returns a dummy tensor that keeps a Python function alive, for the autograd op.
paddle::Tensor holding(pybind11::function backward);

// Zeroes a gradient and recycles its memory if possible. `clear` is Paddle's own way to zero it.
void clear_gradient(const paddle::Tensor& gradient, const pybind11::function& clear);

// Returns a key that changes whenever a `pir.Program`'s text does, and is far quicker to make.
pybind11::bytes snapshot(pybind11::handle program);

}  // namespace bridge
