// The runtime of a Paddle custom device whose memory is the host's. It counts the copies to the host.
#include <atomic>
#include <cstdlib>

#include "paddle/phi/backends/device_ext.h"

namespace {

std::atomic<long> reads;

C_Status copy(const C_Device, void* to, const void* from, size_t size) {
  std::memmove(to, from, size);
  return C_SUCCESS;
}

C_Status read(const C_Device device, void* to, const void* from, size_t size) {
  ++reads;
  return copy(device, to, from, size);
}

C_Status allocate(const C_Device, void** pointer, size_t size) {
  *pointer = std::aligned_alloc(256, (size + 255) / 256 * 256);
  return C_SUCCESS;
}

C_Status release(const C_Device, void* pointer, size_t) {
  std::free(pointer);
  return C_SUCCESS;
}

const auto nothing = [](auto...) { return C_SUCCESS; };

const auto new_handle = [](C_Device, auto* handle) {
  *handle = reinterpret_cast<std::remove_pointer_t<decltype(handle)>>(new char);
  return C_SUCCESS;
};

template <size_t value>
C_Status give(const C_Device, size_t* answer) {
  *answer = value;
  return C_SUCCESS;
}

// Only some releases ask a device which dtypes it has.
template <typename Interface>
void offer_half_dtypes(Interface* device) {
  if constexpr (requires { device->is_float16_supported; }) {
    device->is_float16_supported = device->is_bfloat16_supported = [](C_Device, bool* answer) {
      *answer = true;
      return C_SUCCESS;
    };
  }
}

}  // namespace

extern "C" long simulated_reads() { return reads; }

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("simulated");
  params->sub_device_type = const_cast<char*>("host");
  C_DeviceInterface* device = params->interface;
  std::memset(device, 0, sizeof(*device));

  device->set_device = device->synchronize_device = nothing;
  device->get_device = [](C_Device current) {
    current->id = 0;
    return C_SUCCESS;
  };
  device->create_stream = new_handle;
  device->create_event = new_handle;
  device->destroy_stream = device->query_stream = device->synchronize_stream = nothing;
  device->destroy_event = device->query_event = device->synchronize_event = nothing;
  device->record_event = device->stream_wait_event = nothing;

  device->device_memory_allocate = device->host_memory_allocate = allocate;
  device->device_memory_deallocate = device->host_memory_deallocate = release;
  device->memory_copy_h2d = device->memory_copy_d2d = copy;
  device->memory_copy_d2h = read;
  device->device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    *total = *free = size_t{1} << 33;
    return C_SUCCESS;
  };
  device->device_min_chunk_size = give<256>;
  device->get_device_count = [](size_t* count) { return give<1>(nullptr, count); };
  device->get_device_list = [](size_t* devices) { return give<0>(nullptr, devices); };
  offer_half_dtypes(device);
}
