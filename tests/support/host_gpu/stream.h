#pragma once

#include <functional>

// Work is put off until something waits for it, so a missing wait gives a wrong result.
void enqueue(std::function<void()> work);
