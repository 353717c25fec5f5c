#include "gpu/simulator/operators.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include <list>
#include <string>

#include "gpu/simulator/costs.hpp"
#include "gpu/simulator/generator.hpp"
#include "gpu/simulator/host_call.hpp"

namespace simulator {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

void for_each_device_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& use) {
  if (value.isList()) {
    for (const auto& item : value.toListRef()) for_each_device_tensor(item, use);
  } else if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda()) {
    if (!value.toTensor().is_sparse()) return use(value.toTensor());
    const auto& sparse = static_cast<at::SparseTensorImpl&>(*value.toTensor().unsafeGetTensorImpl());
    use(sparse.indices());
    use(sparse.values());
  }
}

/// Where CUDA's kernels take other types than the CPU's.
void adapt_types(std::string_view name, c10::IValue* arguments) {
  if (name == "_amp_foreach_non_finite_check_and_unscale_") {
    for (const auto& tensor : arguments[0].toTensorVector())
      TORCH_CHECK(tensor.scalar_type() != at::kBFloat16, name,
                  " is not implemented for 'BFloat16' (simulated)");
  } else if (is_one_of(name, {"_softmax", "_log_softmax"}) && arguments[2].toBool()) {
    arguments[0] = arguments[0].toTensor().to(at::kFloat);
    arguments[2] = false;
  } else if (is_one_of(name, {"_softmax_backward_data", "_log_softmax_backward_data"})) {
    arguments[3] = arguments[0].toTensor().scalar_type();
  }
}

void replace_generators(const c10::FunctionSchema& schema, c10::IValue* arguments, c10::Device device) {
  for (std::size_t i = 0; i < schema.arguments().size(); ++i) {
    if (schema.arguments()[i].name() != "generator") continue;
    const bool given = arguments[i].isGenerator() && arguments[i].toGenerator().defined();
    const auto generator = given ? arguments[i].toGenerator() : default_generator(device.index());
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    arguments[i] = generator.get<Generator>()->for_next_kernel();
  }
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

template <DispatchKey host_key>
void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto name = schema.name().substr(schema.name().find("::") + 2);
  const c10::DispatchKeySet cpu(host_key);
  const auto& returns = schema.returns();
  const bool is_view = !returns.empty() && returns[0].alias_info() != nullptr && !is_written(returns[0]);
  if (is_view) return op.redispatchBoxed(cpu, stack);

  const auto first = stack->size() - schema.arguments().size();
  const auto arguments = Values(*stack).slice(first).vec();
  HostCall call;
  for (auto i = first; i < stack->size(); ++i) (*stack)[i] = call.down((*stack)[i]);
  if (!call.device) call.device = device_at(-1);
  TORCH_CHECK(
      !call.mixes_devices || is_one_of(name, {"copy_", "_foreach_copy_", "index", "_index_put_impl_"}),
      "Expected all tensors to be on the same device, but ", name, " has some on ", *call.device,
      " and some elsewhere (simulated)");
  const c10::DeviceGuard on_device(*call.device);
  const auto stream = current_stream(*call.device);
  const bool launches = !touches_no_data(name);
  const auto clock = launches ? enqueue(stream) : Clock();
  clock.await_collectives();
  {
    const c10::impl::ExcludeDispatchKeyGuard kernel_only(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                         c10::autocast_dispatch_keyset);
    adapt_types(name, stack->data() + first);
    replace_generators(schema, stack->data() + first, *call.device);
    op.redispatchBoxed(cpu, stack);
  }
  call.write_back(schema.is_mutable());
  for (auto i = first; i < stack->size(); ++i) (*stack)[i] = call.up((*stack)[i]);
  if (!launches) return;

  const auto note = [&](const c10::IValue& value, Access access) {
    for_each_device_tensor(
        value, [&](const at::Tensor& tensor) { note_access(tensor, access, stream, clock, name); });
  };
  for (std::size_t i = 0; i < arguments.size(); ++i)
    note(arguments[i], is_written(schema.arguments()[i]) ? Access::write : Access::read);
  for (auto i = first; i < stack->size(); ++i) note((*stack)[i], Access::write);
  count([&, kernels = launches_of(name, arguments)](Counts& counts) {
    counts.launches += kernels;
    counts.launches_by_operator[name] += kernels;
  });
  if (makes_host_wait(op, name, arguments)) make_host_wait(clock);
}

/// It takes no generator, so its CPU kernel would draw from the CPU's.
void native_dropout(const c10::OperatorHandle&, Stack* stack) {
  const bool train = torch::jit::pop(*stack).toOptional<bool>().value_or(true);
  const double dropped = torch::jit::pop(*stack).toDouble();
  const double kept = train ? 1 - dropped : 1;
  const auto input = torch::jit::pop(*stack).toTensor();
  const auto mask = input.new_empty(input.sizes(), at::kBool).bernoulli_(kept);
  torch::jit::push(*stack, input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask);
}

void record_dense_on_stream(const c10::OperatorHandle&, Stack* stack) {
  const auto stream = torch::jit::pop(*stack).toStream();
  record_stream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

template <c10::KernelFunction::BoxedKernelFunction* kernel>
void implement(const c10::OperatorName& name, DispatchKey key = DispatchKey::CUDA) {
  immortal<std::list<c10::RegistrationHandleRAII>>().push_back(c10::Dispatcher::singleton().registerImpl(
      name, key, c10::KernelFunction::makeFromBoxedFunction<kernel>(), std::nullopt, nullptr, "simulator"));
}

}  // namespace

void register_operators() {
  // One by one, since a fallback would lose to composite kernels such as that of copy_.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (!name.name.starts_with("aten::") || !op->hasSchema()) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::SparseCPU))
      implement<run_on_host<DispatchKey::SparseCPU>>(name, DispatchKey::SparseCUDA);
    if (name.name == "aten::record_stream") {
      implement<record_dense_on_stream>(name);
    } else if (name == c10::OperatorName("aten::native_dropout", "")) {
      implement<native_dropout>(name);
    } else if (!op->hasKernelForDispatchKey(DispatchKey::CUDA) &&
               (op->hasKernelForDispatchKey(DispatchKey::CPU) || name.name.starts_with("aten::_foreach_") ||
                name == c10::OperatorName("aten::copy_", ""))) {
      implement<run_on_host<DispatchKey::CPU>>(name);
    }
  }
}

}  // namespace simulator
