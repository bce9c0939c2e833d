#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace simulated {

constexpr auto kDevice = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kDeviceCount = 8;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

struct Counters {
  int64_t pinned_bytes = 0;    // allocated now
  int64_t pageable_bytes = 0;  // copied between the device and host memory that is not pinned
  int64_t synchronizations = 0;
  int64_t allocated_bytes = 0;  // on the device
  int64_t reserved_bytes = 0;   // those, and what torch would keep in its cache
  int64_t contexts = 0;         // a bit for each device that this process has used
};
extern Counters counters;

// A device tensor's memory as the device's own kernels see it. It counts as a write by the current stream.
at::Tensor on_host(const at::Tensor& tensor);
// Waits for the current stream of a device. An index of -1 means this thread's current device.
void synchronize(c10::DeviceIndex index);
const at::Generator& default_generator(c10::DeviceIndex index);

}  // namespace simulated
