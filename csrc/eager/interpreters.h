// Enters in the ledger each op that one of Paddle's interpreters runs.
#pragma once

namespace bridge::eager {

// Redirects the interpreters' calls. Returns false if this Paddle lacks one of them.
bool time_interpreters();

}  // namespace bridge::eager
