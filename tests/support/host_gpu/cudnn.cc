// The real cuDNN checks each graph and offers engines, for a described GPU in place of a handle.
// Executing one calls back into Python (operations.py), which reads the attributes kept here.
#include <cudnn.h>
#include <dlfcn.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "stream.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(library(), #name))

using Descriptor = cudnnBackendDescriptor_t;

extern "C" {
const char* gpu_description = nullptr;
void (*execute_graph)(Descriptor graph, size_t count, const int64_t* ids, void* const* data);
}

namespace {

struct Record {
  cudnnBackendDescriptorType_t type;
  std::map<int, std::string> attributes;
  Descriptor graph = nullptr;  // of a plan
};
auto& records = *new std::map<Descriptor, Record>;
Descriptor latest_graph;

void* library() {
  static void* const handle = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD);
  return handle;
}

cudnnStatus_t describe_gpu(Descriptor to, cudnnBackendAttributeName_t name) {
  static const Descriptor gpu = [] {
    Descriptor made;
    if (REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &made) ||
        REAL(cudnnBackendSetAttribute)(made, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                       CUDNN_TYPE_CHAR, strlen(gpu_description) + 1,
                                       gpu_description) ||
        REAL(cudnnBackendFinalize)(made)) {
      abort();
    }
    return made;
  }();
  return REAL(cudnnBackendSetAttribute)(to, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &gpu);
}

size_t size_of(cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_FRACTION) return 16;
  const bool wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE ||
                    type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return wide ? 8 : type == CUDNN_TYPE_BOOLEAN ? 1 : 4;
}

}  // namespace

extern "C" size_t recorded_attribute(Descriptor descriptor, int name, const char** bytes) {
  const std::string& value = records.at(descriptor).attributes[name];
  return *bytes = value.data(), value.size();
}

cudnnStatus_t cudnnCreate(cudnnHandle_t*) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t) { return CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, Descriptor* made) {
  const cudnnStatus_t status = REAL(cudnnBackendCreateDescriptor)(type, made);
  records[*made] = {type};
  return status;
}

cudnnStatus_t cudnnBackendSetAttribute(Descriptor descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE) {
    return describe_gpu(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  }
  records[descriptor].attributes[name].assign(static_cast<const char*>(values),
                                              count * size_of(type));
  return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendFinalize(Descriptor descriptor) {
  Record& record = records[descriptor];
  if (record.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) latest_graph = descriptor;
  if (record.type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) {
    if (const auto status = describe_gpu(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP))
      return status;
  }
  if (record.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {  // building one needs a GPU
    record.graph = latest_graph;
    return CUDNN_STATUS_SUCCESS;
  }
  return REAL(cudnnBackendFinalize)(descriptor);
}

cudnnStatus_t cudnnBackendGetAttribute(Descriptor descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t capacity,
                                       int64_t* count, void* values) {
  if (name != CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    return REAL(cudnnBackendGetAttribute)(descriptor, name, type, capacity, count, values);
  }
  return *count = 1, *static_cast<int64_t*>(values) = 0, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, Descriptor plan, Descriptor pack) {
  enqueue([graph = records.at(plan).graph,
           ids = records.at(pack).attributes.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS),
           data = records.at(pack).attributes.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)] {
    execute_graph(graph, ids.size() / sizeof(int64_t), reinterpret_cast<const int64_t*>(ids.data()),
                  reinterpret_cast<void* const*>(data.data()));
  });
  return CUDNN_STATUS_SUCCESS;
}
