// Gives the simulated device each of the CPU's kernels, and half-precision forms of those that Python names.
// A half kernel widens its operands, runs the float32 kernel and rounds the results, as a GPU's does.
#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace {

using phi::DataType;
using phi::DenseTensor;
using Memory = std::shared_ptr<phi::Allocation>;
using Tensors = std::vector<const DenseTensor*>;

bool is_half(DataType type) { return type == DataType::FLOAT16 || type == DataType::BFLOAT16; }
DataType widened(DataType type) { return is_half(type) ? DataType::FLOAT32 : type; }

void widen(const void* from, float* to, size_t count, DataType type) {
  for (size_t i = 0; i < count; ++i) {
    uint32_t bits = uint32_t{static_cast<const uint16_t*>(from)[i]} << 16;
    std::memcpy(to + i, &bits, 4);
    if (type == DataType::FLOAT16) to[i] = static_cast<const _Float16*>(from)[i];
  }
}

void narrow(const float* from, void* to, size_t count, DataType type) {
  for (size_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, from + i, 4);
    static_cast<uint16_t*>(to)[i] = from[i] != from[i] ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if (type == DataType::FLOAT16) static_cast<_Float16*>(to)[i] = from[i];
  }
}

Memory host_memory(void* pointer, size_t size, bool owned) {
  return Memory(new phi::Allocation(pointer, size, phi::CPUPlace()), [=](phi::Allocation* memory) {
    if (owned) std::free(pointer);
    delete memory;
  });
}

struct Entry {
  std::string name;
  DataType type;
  bool mixes_types;
  phi::Kernel on_cpu;
};

std::deque<Entry> entries;
std::mutex log_lock;
std::string log_text, taken_log;
std::vector<std::weak_ptr<phi::Allocation>> results;

// One call of a kernel. It shows the device's tensors to the CPU's kernel, and takes the results back.
class Launch {
 public:
  Launch(const Entry& entry, const phi::DeviceContext& device) : entry_(entry), device_(device) {
    std::lock_guard guard(log_lock);
    log_text += entry.name + ":" + phi::DataTypeToString(entry.type) + " ";
  }

  static phi::DeviceContext* cpu() { return phi::DeviceContextPool::Instance().Get(phi::CPUPlace()); }

  DenseTensor* input(const DenseTensor* tensor) {
    if (tensor && tensor->initialized() && widened(tensor->dtype()) == DataType::FLOAT32 &&
        widened(entry_.type) == DataType::FLOAT32 && tensor->dtype() != entry_.type && !entry_.mixes_types) {
      PADDLE_THROW(common::errors::InvalidArgument("The %s kernel %s was given %s.", entry_.type, entry_.name,
                                                   tensor->dtype()));
    }
    return shown(tensor);
  }

  DenseTensor* output(DenseTensor* tensor) {
    if (tensor) outputs_.push_back(tensor);
    return shown(tensor);
  }

  void finish() {
    for (DenseTensor* tensor : outputs_) {
      const DenseTensor& result = hosts_.at(tensor);
      auto meta = result.meta();
      DataType type = is_half(entry_.type) && !entry_.mixes_types ? entry_.type : tensor->dtype();
      bool narrows = is_half(type) && meta.dtype == DataType::FLOAT32;
      if (narrows) meta.dtype = type, meta.offset /= 2;
      if (!result.Holder()) continue;
      auto known = std::ranges::find_if(shown_, [&](auto& pair) { return pair.second == result.Holder(); });
      size_t size = result.Holder()->size() / (narrows ? 2 : 1);
      bool is_known = known != shown_.end() && known->first->size() == size;
      Memory memory = is_known ? known->first : device_memory(size);
      if (narrows) {
        narrow(static_cast<float*>(result.Holder()->ptr()), memory->ptr(), size / 2, meta.dtype);
      } else if (size) {
        std::memmove(memory->ptr(), result.Holder()->ptr(), size);
      }
      tensor->ShareDataWith(DenseTensor(memory, meta));
    }
  }

 private:
  Memory device_memory(size_t size) {
    DenseTensor bytes;
    bytes.Resize({static_cast<int64_t>(size)});
    device_.Alloc(&bytes, DataType::UINT8);
    std::lock_guard guard(log_lock);
    if (results.size() == results.capacity()) std::erase_if(results, [](auto& result) { return result.expired(); });
    results.push_back(bytes.Holder());
    return bytes.Holder();
  }

  DenseTensor* shown(const DenseTensor* tensor) {
    if (!tensor) return nullptr;
    if (!hosts_.count(tensor)) {
      auto meta = tensor->meta();
      const Memory& memory = tensor->Holder();
      if (is_half(meta.dtype)) meta.dtype = DataType::FLOAT32, meta.offset *= 2;
      if (memory && !shown_.count(memory)) {
        size_t size = memory->size();
        shown_[memory] = is_half(tensor->dtype()) ? host_memory(std::malloc(2 * size), 2 * size, true)
                                                  : host_memory(memory->ptr(), size, false);
        if (is_half(tensor->dtype())) {
          widen(memory->ptr(), static_cast<float*>(shown_[memory]->ptr()), size / 2, tensor->dtype());
        }
      }
      hosts_.emplace(tensor, DenseTensor(memory ? shown_[memory] : nullptr, meta));
    }
    return &hosts_.at(tensor);
  }

  const Entry& entry_;
  const phi::DeviceContext& device_;
  std::map<const DenseTensor*, DenseTensor> hosts_;
  std::map<Memory, Memory> shown_;
  std::vector<DenseTensor*> outputs_;
};

// An executor hands a kernel its arguments in a context.
void run_in_program(const Entry& entry, phi::KernelContext* given) {
  Launch launch(entry, given->GetDeviceContext<phi::DeviceContext>());
  phi::KernelContext context(Launch::cpu());
  const auto& defined = entry.on_cpu.args_def();
  for (const auto* tensor : given->InputsBetween<DenseTensor>(0, given->InputsSize())) {
    context.EmplaceBackInputWithoutSetRange(launch.input(tensor));
  }
  for (size_t i = 0; i < given->OutputsSize(); ++i) {
    context.EmplaceBackOutputWithoutSetRange(launch.output(given->MutableOutputAt<DenseTensor>(i)));
  }
  for (size_t i = 0; i < given->AttrsSize(); ++i) {
    const auto* type = paddle::get_if<DataType>(&given->AttrAt(i));
    context.EmplaceBackAttr(type ? phi::Attribute(widened(*type)) : given->AttrAt(i));
  }
  for (size_t i = 0; i < defined.input_defs().size(); ++i) {
    context.AssignInputRange(std::pair(given->InputRangeAt(i)), i);
  }
  for (size_t i = 0; i < defined.output_defs().size(); ++i) {
    context.AssignOutputRange(std::pair(given->OutputRangeAt(i)), i);
  }
  entry.on_cpu(&context);
  launch.finish();
}

// Dygraph calls a kernel with its own C++ signature. On x86-64 every such call fits one shape: pointers and
// integers in six registers and then on the stack, and floats in registers of their own.
constexpr size_t kWords = 48, kMostEntries = 16384;
using Words = std::array<uintptr_t, kWords>;
using Floats = std::array<double, 7>;
struct Stack {
  uintptr_t words[kWords - 6];
};

bool is_float(const phi::AttributeArgDef& attribute) {
  return attribute.type_index == phi::AttributeType::FLOAT32 || attribute.type_index == phi::AttributeType::FLOAT64;
}

template <typename T, typename Definition>
bool is(const Definition& argument) {
  return argument.type_index == typeid(T);
}

void run_eagerly(const Entry& entry, Words words, const Floats& f) {
  Launch launch(entry, *reinterpret_cast<phi::DeviceContext*>(words[0]));
  std::deque<paddle::optional<DenseTensor>> optionals;
  std::deque<paddle::optional<Tensors>> lists;
  auto list = [&](Tensors tensors) {
    for (auto& tensor : tensors) tensor = launch.input(tensor);
    return &lists.emplace_back(tensors);
  };
  const auto& defined = entry.on_cpu.args_def();
  auto* word = reinterpret_cast<void**>(words.data());
  *word++ = Launch::cpu();
  for (const auto& input : defined.input_defs()) {
    if (is<DenseTensor>(input)) {
      *word = launch.input(static_cast<DenseTensor*>(*word));
    } else if (is<Tensors>(input)) {
      *word = list(*static_cast<Tensors*>(*word))->get_ptr();
    } else if (is<paddle::optional<Tensors>>(input)) {
      if (auto& given = *static_cast<paddle::optional<Tensors>*>(*word)) *word = list(*given);
    } else if (auto& given = *static_cast<paddle::optional<DenseTensor>*>(*word)) {
      *word = &optionals.emplace_back(*launch.input(given.get_ptr()));
    }
    ++word;
  }
  for (const auto& attribute : defined.attribute_defs()) {
    if (attribute.type_index == phi::AttributeType::DATA_TYPE) {
      auto type = static_cast<DataType>(static_cast<int>(reinterpret_cast<uintptr_t>(*word)));
      *word = reinterpret_cast<void*>(static_cast<uintptr_t>(widened(type)));
    }
    if (attribute.type_index == phi::AttributeType::INT64 && entry.name == "strided_copy" && is_half(entry.type)) {
      *reinterpret_cast<int64_t*>(word) *= 2;  // It is an offset in bytes.
    }
    word += !is_float(attribute);
  }
  for (const auto& output : defined.output_defs()) {
    if (is<DenseTensor*>(output)) {
      *word = launch.output(static_cast<DenseTensor*>(*word));
    } else {
      for (auto& tensor : *static_cast<std::vector<DenseTensor*>*>(*word)) tensor = launch.output(tensor);
    }
    ++word;
  }
  Stack stack;
  std::copy(words.begin() + 6, words.end(), stack.words);
  using W = uintptr_t;
  using D = double;
  entry.on_cpu.GetVariadicKernelFn<void (*)(W, W, W, W, W, W, D, D, D, D, D, D, D, Stack)>()(
      words[0], words[1], words[2], words[3], words[4], words[5], f[0], f[1], f[2], f[3], f[4], f[5], f[6], stack);
  launch.finish();
}

bool can_be_simulated(const phi::Kernel& kernel) {
  const auto& defined = kernel.args_def();
  auto is_dense = [](const auto& argument) {
    return is<DenseTensor>(argument) || is<Tensors>(argument) || is<paddle::optional<DenseTensor>>(argument) ||
           is<paddle::optional<Tensors>>(argument) || is<DenseTensor*>(argument) ||
           is<std::vector<DenseTensor*>>(argument);
  };
  return kernel.GetKernelRegisteredType() == phi::KernelRegisteredType::FUNCTION &&
         std::ranges::all_of(defined.input_defs(), is_dense) && std::ranges::all_of(defined.output_defs(), is_dense) &&
         std::ranges::count_if(defined.attribute_defs(), is_float) <= std::ssize(Floats());
}

}  // namespace

// Each kernel needs an address of its own. Stub number n, of 16 bytes, passes n in the last float register.
asm(R"(
  .text
  .balign 16
stubs:
  .set number, 0
  .rept 16384
  movl $number, %eax
  movd %eax, %xmm7
  jmp after_stub
  .balign 16
  .set number, number + 1
  .endr
)");
extern "C" __attribute__((visibility("hidden"))) char stubs[];

extern "C" __attribute__((visibility("hidden"))) void after_stub(
    uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f, double f0, double f1, double f2,
    double f3, double f4, double f5, double f6, double number, Stack stack) {
  Words words{a, b, c, d, e, f};
  std::ranges::copy(stack.words, words.begin() + 6);
  run_eagerly(entries[std::bit_cast<uint64_t>(number)], words, {f0, f1, f2, f3, f4, f5, f6});
}

// Give the device the CPU's kernels of this name. With `hollow`, it gets half kernels that can only be listed.
extern "C" void simulate(const char* name, bool with_half, bool mixes_types, bool hollow) {
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  phi::Backend device = phi::TransToPhiBackend(phi::CustomPlace("simulated", 0));
  auto key = [](phi::Backend backend, DataType type) { return phi::KernelKey(backend, phi::DataLayout::ALL_LAYOUT, type); };
  for (int number = 1; number < static_cast<int>(DataType::NUM_DATA_TYPES); ++number) {
    auto type = static_cast<DataType>(number);
    if (hollow && is_half(type)) kernels[key(device, type)];
    auto found = kernels.find(key(phi::Backend::CPU, widened(type)));
    bool is_paddles = kernels.count(key(phi::Backend::CUSTOM, type));
    if (found == kernels.end() || is_paddles || !can_be_simulated(found->second)) continue;
    if (is_half(type) && !with_half) continue;
    if (entries.size() == kMostEntries) std::abort();
    char* stub = stubs + 16 * entries.size();
    const Entry* entry = &entries.emplace_back(Entry{name, type, mixes_types, found->second});
    phi::Kernel kernel([entry](phi::KernelContext* context) { run_in_program(*entry, context); }, stub);
    auto& defined = *kernel.mutable_args_def() = entry->on_cpu.args_def();
    auto move = [&](phi::TensorArgDef& argument) {
      if (argument.backend == phi::Backend::CPU) argument.backend = device;
      if (argument.dtype == widened(type)) argument.dtype = mixes_types ? DataType::UNDEFINED : type;
    };
    std::ranges::for_each(defined.input_defs(), move);
    std::ranges::for_each(defined.output_defs(), move);
    kernels[key(device, type)] = kernel;
  }
}

// Return "name:dtype " for each kernel that has run since the last call.
extern "C" const char* take_launches() {
  std::lock_guard guard(log_lock);
  return (taken_log = std::exchange(log_text, "")).c_str();
}

extern "C" int live_bytes() {
  std::lock_guard guard(log_lock);
  int total = 0;
  for (const auto& result : results) total += result.expired() ? 0 : result.lock()->size();
  return total;
}
