// The custom ops. Paddle aborts on a list of outputs that is not in place, so each count of outputs
// is an op type of its own.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "paddle/tensors.h"

namespace bridge {

void define_engine_op(std::string name, int output_count, bool has_state);

// The number by which an engine op names this caller, for as long as someone else keeps it alive.
int attach(const std::shared_ptr<Caller>& caller);

void define_autograd_op(const std::string& name, int output_count);

// An empty tensor that keeps a Python function alive, for the autograd op.
paddle::Tensor holding(pybind11::function backward);

// `clear` is Paddle's own way to set the gradient to zero.
void clear_gradient(const paddle::Tensor& gradient, const pybind11::function& clear);

// Changes whenever the text of a `pir.Program` does, and is far quicker to make.
pybind11::bytes snapshot(pybind11::handle program);

}  // namespace bridge
