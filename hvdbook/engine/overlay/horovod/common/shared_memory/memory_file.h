// Memory that the processes of one user on one host can map together.
//
// It is a file with no name in any folder, made by memfd_create. So it needs no room in /dev/shm,
// and the kernel frees it with the last process, however that ends. The others reach it through
// the maker's entry in /proc, which the kernel opens to the same user alone.

#ifndef HOROVOD_SHARED_MEMORY_MEMORY_FILE_H
#define HOROVOD_SHARED_MEMORY_MEMORY_FILE_H

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <system_error>

namespace horovod {
namespace common {
namespace shared_memory {

// What the maker sends to the others, so that they find the file.
struct Address {
  int process = 0;
  int descriptor = 0;
  uint64_t token = 0; // in another container, the same process number means another process

  std::string Name() const { return "horovod-" + std::to_string(token); }
};

class MemoryFile {
public:
  static std::unique_ptr<MemoryFile> Make(size_t bytes, Address& address) {
    rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < bytes) {
      throw std::runtime_error("the limit of `ulimit -f` is too low"); // to try would mean SIGXFSZ
    }
    std::random_device random;
    address.token = std::uniform_int_distribution<uint64_t>()(random);
    // By its number, as glibc has had the function only since 2.27, and conda builds for 2.17.
    const unsigned int close_on_exec = 1;
    const int descriptor = syscall(SYS_memfd_create, address.Name().c_str(), close_on_exec);
    Check(descriptor >= 0, "memfd_create");
    std::unique_ptr<MemoryFile> file(new MemoryFile(descriptor));
    Check(fchmod(descriptor, S_IRUSR | S_IWUSR) == 0, "fchmod");
    // Take every page now. One that is missing when it is first touched would mean SIGBUS.
    Check(fallocate(descriptor, 0, 0, bytes) == 0, "fallocate");
    file->Map(bytes);
    address.process = getpid();
    address.descriptor = descriptor;
    return file;
  }

  static std::unique_ptr<MemoryFile> Open(size_t bytes, const Address& address) {
    const std::string path =
        "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
    char target[256] = {};
    Check(readlink(path.c_str(), target, sizeof(target) - 1) >= 0, path);
    if (std::string(target).find(address.Name()) == std::string::npos) {
      throw std::runtime_error(path + " belongs to a process of another container");
    }
    const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    Check(descriptor >= 0, path);
    std::unique_ptr<MemoryFile> file(new MemoryFile(descriptor));
    file->Map(bytes);
    return file;
  }

  MemoryFile(const MemoryFile&) = delete;

  ~MemoryFile() {
    if (start_ != nullptr) {
      munmap(start_, bytes_);
    }
    close(descriptor_);
  }

  char* Start() const { return start_; }

  // Each process locks one byte as its sign of life. The kernel drops the lock when the process
  // closes the file or ends, and a forked child does not inherit it.
  void ShowPresence(int member) {
    struct flock lock = LockOn(member);
    Check(fcntl(descriptor_, F_SETLK, &lock) == 0, "fcntl");
  }

  bool IsPresent(int other_member) const {
    struct flock lock = LockOn(other_member);
    Check(fcntl(descriptor_, F_GETLK, &lock) == 0, "fcntl");
    return lock.l_type != F_UNLCK;
  }

private:
  explicit MemoryFile(int descriptor) : descriptor_(descriptor) {}

  static void Check(bool succeeded, const std::string& what) {
    if (!succeeded) {
      throw std::system_error(errno, std::generic_category(), what);
    }
  }

  static struct flock LockOn(int byte) {
    struct flock lock = {};
    lock.l_type = F_WRLCK;
    lock.l_whence = SEEK_SET;
    lock.l_start = byte;
    lock.l_len = 1;
    return lock;
  }

  void Map(size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    Check(start != MAP_FAILED, "mmap");
    start_ = static_cast<char*>(start);
    bytes_ = bytes;
  }

  const int descriptor_;
  char* start_ = nullptr;
  size_t bytes_ = 0;
};

} // namespace shared_memory
} // namespace common
} // namespace horovod

#endif // HOROVOD_SHARED_MEMORY_MEMORY_FILE_H
