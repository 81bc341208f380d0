// Calls of every size up to the stated limits are launched within CUDA's own, or are refused before any launch.
#include <gtest/gtest.h>

#include <functional>
#include <set>
#include <string_view>

#include "simulated/calls.h"
#include "simulated/gpus.h"

namespace latentia::tests {
namespace {

// Makes calls on each GPU in turn, and passes `count` that were launched on to `check`.
void for_each_launched(const Operator& tested, int count, const std::function<void(const Draw&, const Call&)>& check) {
  constexpr int kCallersDevice = 1;
  for (int seed = 0, launched = 0; launched < count && !testing::Test::HasFailure(); ++seed) {
    ASSERT_LT(seed, 100 * count) << "too few calls are served";
    simulation = {.current_device = kCallersDevice};
    const int device = seed % static_cast<int>(kGpus.size());
    Draw draw(device, seed);
    const Call call = tested.draw(draw);
    if (!draw.could_exist()) continue;
    SCOPED_TRACE(draw.notes());
    try {
      call();
      ++launched;
      EXPECT_EQ(simulation.last_launch_device, device);
      check(draw, call);
    } catch (const Error& error) {
      EXPECT_NE(error.kind(), Error::Kind::kDevice) << error.what();
      EXPECT_EQ(simulation.launches, 0) << error.what();
    }
    EXPECT_EQ(simulation.current_device, kCallersDevice);
    EXPECT_EQ(simulation.live_allocations, 0);
    EXPECT_TRUE(simulation.unjoined_streams.empty());
  }
}

// The Python suite skips a kernel that is not.
TEST(Kernels, AreListedAsAvailable) {
  for (const KernelInfo& kernel : kernels()) EXPECT_TRUE(kernel.available || kernel.backend != "cuda") << kernel.name;
}

class Launches : public testing::TestWithParam<Operator> {};

TEST_P(Launches, StayWithinCudasLimitsOrAreRefused) {
  std::set<std::string_view> unreached;
  for (const KernelInfo& kernel : kernels()) {
    if (kernel.backend == "cuda" && kernel.operation == GetParam().name) unreached.insert(kernel.name);
  }
  for_each_launched(GetParam(), 20'000, [&](const Draw& draw, const Call& /*call*/) {
    if (draw.forced()) unreached.erase(draw.forced()->name);
  });
  if (HasFailure()) return;
  for (const std::string_view name : unreached) ADD_FAILURE() << "no call was drawn that " << name << " serves";
}

TEST_P(Launches, ThrowWithoutMemoryAndThenWork) {
  for_each_launched(GetParam(), 200, [](const Draw& /*draw*/, const Call& call) {
    const int launches = simulation.launches;
    for (int step = 0; simulation.calls_until_failure < 0; ++step) {
      simulation.calls_until_failure = step;
      simulation.launches = 0;
      try {
        call();
        EXPECT_GE(simulation.calls_until_failure, 0) << "a failure was ignored";
        EXPECT_EQ(simulation.launches, launches);
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), Error::Kind::kDevice) << error.what();
        EXPECT_TRUE(simulation.unjoined_streams.empty()) << error.what();
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(EveryOperator, Launches, testing::ValuesIn(operators().begin(), operators().end()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace latentia::tests
