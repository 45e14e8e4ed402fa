// Devices, streams and events. Kernels run at once, so only copies between the host and a device ever wait.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>

namespace simulation {

constexpr auto SIMULATED = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex DEVICE_COUNT = 8;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, DEVICE_COUNT> current_streams{};

// A copy that has been asked for. Every stream and event that waits for it shares it, and it happens once.
class LateCopy {
 public:
  explicit LateCopy(std::function<void()> copy) : copy_(std::move(copy)) {}
  void land() {
    std::call_once(once_, [this] { std::exchange(copy_, nullptr)(); });
  }

 private:
  std::function<void()> copy_;
  std::once_flag once_;
};
using LateCopies = std::vector<std::shared_ptr<LateCopy>>;

inline void land(const LateCopies& copies) {
  for (const auto& copy : copies) copy->land();
}

// The copies that each stream has yet to make, or waits for.
class Queues {
 public:
  void add(const c10::Stream& stream, const LateCopies& copies) {
    std::lock_guard lock(mutex_);
    auto& queue = queues_[{stream.device_index(), stream.id()}];
    for (const auto& copy : copies) {
      if (std::find(queue.begin(), queue.end(), copy) == queue.end()) queue.push_back(copy);
    }
  }
  LateCopies of(const c10::Stream& stream) {
    std::lock_guard lock(mutex_);
    return queues_[{stream.device_index(), stream.id()}];
  }
  // Without a stream, those of the whole device.
  LateCopies take(c10::DeviceIndex device, std::optional<c10::StreamId> stream = std::nullopt) {
    std::lock_guard lock(mutex_);
    LateCopies taken;
    for (auto& [place, queue] : queues_) {
      if (place.first == device && place.second == stream.value_or(place.second)) {
        taken.insert(taken.end(), queue.begin(), queue.end());
        queue.clear();
      }
    }
    return taken;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<c10::DeviceIndex, c10::StreamId>, LateCopies> queues_;
};
// Never destroyed, because they hold tensors and Python may be gone by then.
inline Queues& downloads = *new Queues;
inline Queues& uploads = *new Queues;

inline c10::Stream current_stream(c10::Device device) {
  const auto index = device.has_index() ? device.index() : current_device;
  return c10::Stream(c10::Stream::UNSAFE, {SIMULATED, index}, current_streams.at(index));
}

inline void synchronize(c10::DeviceIndex device, std::optional<c10::StreamId> stream = std::nullopt) {
  land(uploads.take(device));
  land(downloads.take(device, stream));
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIMULATED; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }
  c10::Device getDevice() const override { return {SIMULATED, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, current_stream(device).device());
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> count = 0;
    return c10::Stream(c10::Stream::UNSAFE, current_stream(device).device(), ++count);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const auto before = current_stream(stream.device());
    current_streams.at(stream.device_index()) = stream.id();
    return before;
  }
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream.device_index(), stream.id()); }
  void synchronizeDevice(const c10::DeviceIndex device) const override {
    synchronize(device < 0 ? current_device : device);
  }

  // An event is the list of copies that its stream had yet to make.
  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    destroyEvent(*event, 0);
    *event = new LateCopies(downloads.of(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) downloads.add(stream, *static_cast<LateCopies*>(event));
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    for (c10::DeviceIndex device = 0; device < DEVICE_COUNT; ++device) land(uploads.take(device));
    if (event) land(*static_cast<LateCopies*>(event));
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override {
    delete static_cast<LateCopies*>(event);
  }
};

}  // namespace simulation
