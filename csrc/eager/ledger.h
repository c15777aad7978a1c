// The ledger says where each thread's time goes. It is kept only while a report is asked for.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bridge::eager::ledger {

inline std::atomic<bool> is_on = false;

// Nothing is charged to `kPython`, whose time is what the thread computes outside all other spans.
enum class Share { kEngine, kPaddle, kPython, kCompiling, kData };

template <typename Text>
struct BasicLabel {
  Share share;
  Text op{}, reason{};
  Text flush{};  // its cause
  Text line{};   // of the user's code
};
using Label = BasicLabel<std::string_view>;

struct Amount {
  int64_t count = 0, nanoseconds = 0;

  void operator+=(Amount more) { count += more.count, nanoseconds += more.nanoseconds; }
};

// An account sums the spans that have one label. It is never freed.
struct Account {
  size_t number;
  BasicLabel<std::string> label;
  Amount total;  // of all threads
};

// A span charges its lifetime, less that of the spans inside it, to its label's account. It takes
// an empty reason, flush or line from the span around it. Compiling and loading data keep all the
// time inside them.
class Span {
 public:
  explicit Span(const Label& label) {
    if (is_on) begin(label);
  }
  ~Span() {
    if (is_open_) end();
  }
  Span(const Span&) = delete;

 private:
  void begin(const Label& label);
  void end();

  bool is_open_ = false;
  Account* outer_;
  int64_t start_, start_on_cpu_, charged_before_;
};

// Gives the innermost span a reason that was not known when it began.
void blame(std::string_view reason);

// The barrier may not know the user's line, so the charges of its flushes wait for one here.
bool has_unplaced();
void place(std::string_view line);

std::vector<Account> accounts();

// A lap timer tells what one thread has done since it last asked.
class LapTimer {
 public:
  LapTimer() { lap(); }

  // Returns the nanoseconds that have passed, and those that the thread has computed outside spans.
  // Four numbers follow for each account that has changed: its number, whether the time was that of
  // a thread without Python, the count, and the nanoseconds.
  std::vector<int64_t> lap();

 private:
  int64_t time_ = 0, in_python_ = 0;
  std::vector<Amount> own_, background_;
};

}  // namespace bridge::eager::ledger
