// Gives a CPU build of torch one CUDA device, whose memory is the host's. kernels.py supplies its kernels.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <mutex>

namespace at {

const Device kOnly(kCUDA, 0);

// With one device and one stream, there is nothing to switch and nothing to wait for.
struct OneDevice : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return kOnly; }
  Device exchangeDevice(Device) const override { return kOnly; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kOnly); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, OneDevice);

// torch looks the class up by this name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  DeviceIndex deviceCount() const override { return 1; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isAvailable() const override { return true; }
  bool isBuilt() const override { return true; }
  void init() const override {}
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace {

std::mutex meter;
int64_t allocated = 0, most = 0;

void count(int64_t bytes) {
  std::lock_guard<std::mutex> lock(meter);
  allocated += bytes;
  most = std::max(most, allocated);
}

// Keeps the memory alive that another storage points into.
struct Loan {
  c10::Storage lender;
  int64_t counted;
  Loan(c10::Storage storage, int64_t bytes) : lender(std::move(storage)), counted(bytes) { count(counted); }
  ~Loan() { count(-counted); }
  static void end(void* loan) { delete static_cast<Loan*>(loan); }
};

c10::DataPtr borrow(const c10::Storage& storage, bool cuda) {
  auto* loan = new Loan(storage, cuda ? storage.nbytes() : 0);
  return {storage.mutable_data(), loan, Loan::end, cuda ? at::kOnly : at::Device(at::kCPU)};
}

// A tensor on the other device that has the same memory.
at::Tensor across(const at::Tensor& tensor) {
  const bool cuda = !tensor.is_cuda();
  c10::Storage storage(
      {}, tensor.storage().nbytes(), borrow(tensor.storage(), cuda), c10::GetAllocator(at::kCPU), true);
  const c10::DispatchKeySet keys(cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  auto twin = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  twin._set_conj(tensor.is_conj());
  twin._set_neg(tensor.is_neg());
  return twin;
}

// Has a CUDA tensor follow its twin, which a kernel has resized.
void follow(const at::Tensor& tensor, const at::Tensor& twin) {
  auto* own = tensor.unsafeGetTensorImpl();
  if (twin.storage().data() != tensor.storage().data()) {
    tensor.storage().set_data_ptr_noswap(borrow(twin.storage(), true));
    tensor.storage().set_nbytes(twin.storage().nbytes());
  }
  own->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
}

// The bytes allocated now, and the most since the last reset.
std::vector<int64_t> memory(bool reset) {
  std::lock_guard<std::mutex> lock(meter);
  if (reset) most = allocated;
  return {allocated, most};
}

}  // namespace

TORCH_LIBRARY(simulated_cuda, library) {
  library.def("across", across);
  library.def("follow", follow);
  library.def("memory", memory);
}
