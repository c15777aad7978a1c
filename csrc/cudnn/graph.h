// Wraps cuDNN's graph API: its descriptors, and a kernel that runs an operation graph.
#pragma once

#include <deque>

#include "cudnn/context.h"

namespace bridge::gpu {

// Owns a backend descriptor. Set its attributes, then finalize it. Copies share the descriptor, and
// it keeps alive those that it refers to.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type);

  template <typename T>
  Descriptor& set(Name name, Type type, const std::vector<T>& values) {
    check(cudnnBackendSetAttribute(raw(), name, type, values.size(), values.data()),
          "describing an operation");
    return *this;
  }
  template <typename T>
  Descriptor& set(Name name, Type type, const T& value) {
    check(cudnnBackendSetAttribute(raw(), name, type, 1, &value), "describing an operation");
    return *this;
  }
  Descriptor& set(Name name, const Dims& values) { return set(name, CUDNN_TYPE_INT64, values); }
  Descriptor& set(Name name, const std::vector<Descriptor>& parts);
  Descriptor& set(Name name, const Descriptor& part) { return set(name, std::vector{part}); }
  Descriptor& finalize();

  // Reads up to `capacity` values.
  template <typename T>
  std::vector<T> get(Name name, Type type, int64_t capacity = 1) const {
    std::vector<T> values(capacity);
    values.resize(std::min(capacity, read(name, type, capacity, values.data())));
    return values;
  }
  std::vector<Descriptor> get_parts(Name name, cudnnBackendDescriptorType_t type,
                                    int64_t capacity) const;
  int64_t count_parts(Name name) const {
    return read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
  }

  cudnnBackendDescriptor_t raw() const { return shared_->handle.get(); }

 private:
  struct Shared {
    std::vector<Descriptor> parts;
    Owned<cudnnBackendDescriptor_t, cudnnBackendDestroyDescriptor> handle;
  };

  int64_t read(Name name, Type type, int64_t capacity, void* values) const;

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

// Runs an operation graph. A subclass describes tensors and operations on them, then calls `use`.
class GraphKernel : public GpuKernel {
 public:
  size_t scratch_bytes() const override { return own_bytes_ + workspace_bytes_; }
  std::string implementation() const override { return engine_; }

 protected:
  explicit GraphKernel(const KernelSpec& spec) : tf32_(spec.setting<int64_t>("tf32")) {}

  Descriptor operand(const Layout& layout);
  // Returns a virtual tensor, which flows from one operation to the next and is never stored.
  Descriptor intermediate(const Layout& like);
  // Returns a tensor in scratch memory, which is zero when the graph starts.
  Descriptor temporary(const Layout& like);
  Descriptor scalar(float value, size_t rank);
  Descriptor graph_of(const std::vector<Descriptor>& operations) const;

  // Takes the first engine that is exact enough and deterministic. Throws if there is none.
  void use(const std::vector<Descriptor>& operations);

  void launch(void* const* operands, std::byte* scratch) override;

 private:
  using Locate = std::function<void*(void* const* operands, std::byte* scratch)>;

  Descriptor tensor(const Layout& layout, Locate locate);
  bool is_suitable(const Descriptor& engine) const;
  void adopt(const Descriptor& configuration);

  const bool tf32_;
  int64_t last_id_ = 0;
  Dims stored_ids_;
  std::vector<Locate> locators_;
  std::deque<float> scalars_;
  size_t own_bytes_ = 0, workspace_bytes_ = 0;
  std::optional<Descriptor> plan_;
  std::string engine_;
};

// Returns a pointwise operation that is not finalized yet, as it may get a second operand.
Descriptor pointwise(cudnnPointwiseMode_t mode, const Descriptor& x, const Descriptor& y);

// Returns the layout with dense strides, even on axes of size 1. `order` lists the outermost first.
Layout dense(Layout layout, const std::vector<size_t>& order);

// Returns the layout as a cuDNN image. cuDNN wants at least two spatial axes, and infers the format
// from the strides, even where a size of 1 leaves them free. `layout` must be dense in the format
// that the step names.
Layout as_image(const KernelSpec& spec, Layout layout);

// Returns the layout of a vector with an entry for each channel, at the rank of `image`.
Layout per_channel(const KernelSpec& spec, size_t slot, const Layout& image);

// Returns a step's values for each spatial axis, and `filler` for the axes that `as_image` adds.
Dims spatial(const KernelSpec& spec, const std::string& name, int64_t filler);

}  // namespace bridge::gpu
