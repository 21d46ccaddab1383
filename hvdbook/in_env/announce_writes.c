// Preloaded into each process of a job under `hvdbook check`. It announces a change to a file
// before it is made, and waits for permission. The other end is hvdbook/check/shelter.py.
//
// This is in C because PyTorch, TensorFlow, MXNet and HDF5 write their files without Python.

#define _GNU_SOURCE
#undef _FORTIFY_SOURCE  // which would define some of these functions in the headers
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>
#include <utime.h>

// The C library's own function of that name.
#define REAL(name)                                  \
  ({                                                \
    static __typeof__(&name) real;                  \
    if (!real) real = dlsym(RTLD_NEXT, #name);      \
    real;                                           \
  })

enum { FOLLOW_LINKS = true, KEEP_LINKS = false, MOST_DESCRIPTORS = 65536 };

const int hvdbook_announces_writes = 1;  // a rank looks for this before it runs the script
static struct sockaddr_un address = {AF_UNIX};
static char own_folder[PATH_MAX];  // the observer's files
static bool awaits_first_write[MOST_DESCRIPTORS];

static const char *variable(const char *name) {
  const char *value = getenv(name);
  return value ? value : "";
}

// Read at load time, because a program may clear its environment.
__attribute__((constructor)) static void read_settings(void) {
  strncpy(address.sun_path + 1, variable("HVDBOOK_CHECK_SOCKET"), sizeof address.sun_path - 2);
  snprintf(own_folder, PATH_MAX, "%s/", variable("HVDBOOK_CHECK_FOLDER"));
}

// ---- Announcing ----

// The events: change, empty (a change that drops the content), write, rename and made.
static bool announce(const char *event, const char *path, const char *target) {
  if (own_folder[1] && !strncmp(path, own_folder, strlen(own_folder))) return true;
  const int earlier_errno = errno;
  // A rank's Python answers this signal by noting its line. Other programs ignore it.
  if (strcmp(event, "change") && strcmp(event, "made")) raise(SIGURG);

  char message[2 * PATH_MAX + 64];
  const char *rank = variable("HVDBOOK_CHECK_RANK");
  int length = snprintf(message, sizeof message, "%s%c%.9s%c%s%c%s", event, 0, rank, 0, path, 0, target);
  socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
  int line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  char answer = 'n';
  if (!TEMP_FAILURE_RETRY(connect(line, (struct sockaddr *)&address, size))) {
    TEMP_FAILURE_RETRY(send(line, message, length, MSG_NOSIGNAL));
    TEMP_FAILURE_RETRY(recv(line, &answer, 1, 0));
  }
  close(line);
  errno = answer == 'y' ? earlier_errno : EROFS;
  return answer == 'y';
}

// The absolute path, with no link in its folders. False if there is no such folder.
static bool resolve(int folder, const char *path, bool follow, char whole[PATH_MAX]) {
  char joined[PATH_MAX];
  if (!path || !*path) return false;
  if (path[0] == '/') snprintf(joined, PATH_MAX, "%s", path);
  else if (folder == AT_FDCWD) snprintf(joined, PATH_MAX, "./%s", path);
  else snprintf(joined, PATH_MAX, "/proc/self/fd/%d/%s", folder, path);
  if (follow && realpath(joined, whole)) return true;

  char *end = joined + strlen(joined);
  while (end > joined + 1 && end[-1] == '/') *--end = 0;
  char *slash = strrchr(joined, '/');
  if (!slash) return false;
  *slash = 0;
  if (!realpath(*joined ? joined : "/", whole)) return false;
  size_t length = strcmp(whole, "/") ? strlen(whole) : 0;
  snprintf(whole + length, PATH_MAX - length, "/%s", slash + 1);
  return true;
}

static bool may_change(int folder, const char *path, bool follow) {
  char whole[PATH_MAX];
  return !resolve(folder, path, follow, whole) || announce("change", whole, "");
}

// Opening is not yet writing: all ranks may open a lock, or a log that only one of them fills.
static int opened(int descriptor, bool for_writing) {
  if (descriptor >= 0 && descriptor < MOST_DESCRIPTORS) awaits_first_write[descriptor] = for_writing;
  return descriptor;
}

__attribute__((noinline)) static void announce_write(int descriptor) {
  char link[32], path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (readlink(link, path, PATH_MAX - 1) > 0 && path[0] == '/') announce("write", path, "");
}

// Python's faulthandler writes from there. That stack has no room for our paths and for snprintf.
static bool is_on_the_signal_stack(void) {
  stack_t stack;
  return !sigaltstack(NULL, &stack) && stack.ss_flags & SS_ONSTACK;
}

static void note_write(int descriptor) {
  if (descriptor < 0 || descriptor >= MOST_DESCRIPTORS || !awaits_first_write[descriptor]) return;
  if (is_on_the_signal_stack()) return;
  awaits_first_write[descriptor] = false;
  announce_write(descriptor);
}

// ---- Opening ----

static int open_in(int folder, const char *path, int flags, mode_t mode) {
  bool for_writing = flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC);
  char whole[PATH_MAX];
  bool is_known = for_writing && resolve(folder, path, FOLLOW_LINKS, whole);
  if (is_known && !announce(flags & O_TRUNC ? "empty" : "change", whole, "")) return -1;
  return opened(REAL(openat64)(folder, path, flags, mode), for_writing);
}

#define OPEN(name, folder, ...)                                                        \
  int name(__VA_ARGS__, int flags, ...) {                                              \
    va_list rest;                                                                      \
    va_start(rest, flags);                                                             \
    bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                \
    mode_t mode = creates ? va_arg(rest, mode_t) : 0;                                  \
    va_end(rest);                                                                      \
    return open_in(folder, path, flags, mode);                                         \
  }

OPEN(open, AT_FDCWD, const char *path)
OPEN(open64, AT_FDCWD, const char *path)
OPEN(openat, folder, int folder, const char *path)
OPEN(openat64, folder, int folder, const char *path)
int __open_2(const char *path, int flags) { return open(path, flags, 0); }
int __open64_2(const char *path, int flags) { return open(path, flags, 0); }
int __openat_2(int folder, const char *path, int flags) { return openat(folder, path, flags, 0); }
int __openat64_2(int folder, const char *path, int flags) { return openat(folder, path, flags, 0); }
int creat(const char *path, mode_t mode) { return open(path, O_CREAT | O_WRONLY | O_TRUNC, mode); }
int creat64(const char *path, mode_t mode) { return creat(path, mode); }

FILE *fopen64(const char *path, const char *mode) {
  bool for_writing = strpbrk(mode, "wa+");
  if (for_writing && !may_change(AT_FDCWD, path, FOLLOW_LINKS)) return NULL;
  FILE *file = REAL(fopen64)(path, mode);
  if (file) opened(fileno(file), for_writing);
  if (file && mode[0] == 'w') note_write(fileno(file));  // stdio's own writes do not come by here
  return file;
}

FILE *freopen64(const char *path, const char *mode, FILE *file) {
  if (strpbrk(mode, "wa+") && !may_change(AT_FDCWD, path, FOLLOW_LINKS)) return NULL;
  return REAL(freopen64)(path, mode, file);
}

FILE *fopen(const char *path, const char *mode) { return fopen64(path, mode); }
FILE *freopen(const char *path, const char *mode, FILE *file) { return freopen64(path, mode, file); }

// ---- Writing ----

#define WRITE(name, parameters, arguments) \
  ssize_t name parameters {                \
    note_write(file);                      \
    return REAL(name) arguments;           \
  }

WRITE(write, (int file, const void *bytes, size_t size), (file, bytes, size))
WRITE(writev, (int file, const struct iovec *parts, int count), (file, parts, count))
WRITE(pwrite, (int file, const void *bytes, size_t size, off_t at), (file, bytes, size, at))
WRITE(pwrite64, (int file, const void *bytes, size_t size, off64_t at), (file, bytes, size, at))
WRITE(sendfile, (int file, int from, off_t *at, size_t size), (file, from, at, size))
WRITE(sendfile64, (int file, int from, off64_t *at, size_t size), (file, from, at, size))

// ---- Other changes to one path ----

#define CHANGE(name, folder, follow, parameters, arguments)                 \
  int name parameters {                                                     \
    return may_change(folder, path, follow) ? REAL(name) arguments : -1;    \
  }

CHANGE(unlink, AT_FDCWD, KEEP_LINKS, (const char *path), (path))
CHANGE(unlinkat, folder, KEEP_LINKS, (int folder, const char *path, int flags), (folder, path, flags))
CHANGE(remove, AT_FDCWD, KEEP_LINKS, (const char *path), (path))
CHANGE(rmdir, AT_FDCWD, KEEP_LINKS, (const char *path), (path))
CHANGE(mkdir, AT_FDCWD, KEEP_LINKS, (const char *path, mode_t mode), (path, mode))
CHANGE(mkdirat, folder, KEEP_LINKS, (int folder, const char *path, mode_t mode), (folder, path, mode))
CHANGE(symlink, AT_FDCWD, KEEP_LINKS, (const char *to, const char *path), (to, path))
CHANGE(symlinkat, folder, KEEP_LINKS, (const char *to, int folder, const char *path), (to, folder, path))
CHANGE(link, AT_FDCWD, KEEP_LINKS, (const char *to, const char *path), (to, path))
CHANGE(linkat, folder, KEEP_LINKS, (int base, const char *to, int folder, const char *path, int flags),
       (base, to, folder, path, flags))
CHANGE(truncate, AT_FDCWD, FOLLOW_LINKS, (const char *path, off_t size), (path, size))
CHANGE(truncate64, AT_FDCWD, FOLLOW_LINKS, (const char *path, off64_t size), (path, size))
CHANGE(chmod, AT_FDCWD, FOLLOW_LINKS, (const char *path, mode_t mode), (path, mode))
CHANGE(fchmodat, folder, FOLLOW_LINKS, (int folder, const char *path, mode_t mode, int flags),
       (folder, path, mode, flags))
CHANGE(utime, AT_FDCWD, FOLLOW_LINKS, (const char *path, const struct utimbuf *times), (path, times))
CHANGE(utimes, AT_FDCWD, FOLLOW_LINKS, (const char *path, const struct timeval times[2]), (path, times))
CHANGE(utimensat, folder, FOLLOW_LINKS,
       (int folder, const char *path, const struct timespec times[2], int flags), (folder, path, times, flags))

// ---- Temporary files, whose names are known only afterwards ----

static void note_made(const char *path) {
  char whole[PATH_MAX];
  if (resolve(AT_FDCWD, path, KEEP_LINKS, whole)) announce("made", whole, "");
}

int mkostemps64(char *path, int suffix, int flags) {
  int descriptor = REAL(mkostemps64)(path, suffix, flags);
  if (descriptor >= 0) note_made(path);
  return descriptor;
}

int mkstemp(char *path) { return mkostemps64(path, 0, 0); }
int mkstemp64(char *path) { return mkostemps64(path, 0, 0); }
int mkostemp(char *path, int flags) { return mkostemps64(path, 0, flags); }
int mkostemp64(char *path, int flags) { return mkostemps64(path, 0, flags); }
int mkstemps(char *path, int suffix) { return mkostemps64(path, suffix, 0); }
int mkstemps64(char *path, int suffix) { return mkostemps64(path, suffix, 0); }

char *mkdtemp(char *path) {
  char *made = REAL(mkdtemp)(path);
  if (made) note_made(made);
  return made;
}

// ---- Renaming ----

// An overlay is a file system of its own, so it refuses some renames that the real disk allows.
static int move_by_copying(char *source, char *target) {
  char *words[] = {"mv", "-fT", "--", source, target, NULL};
  char *without_this_library[] = {NULL};
  pid_t child;
  int status = 1;
  if (!posix_spawn(&child, "/bin/mv", NULL, NULL, words, without_this_library)) {
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  }
  errno = EXDEV;
  return status ? -1 : 0;
}

int renameat2(int from, const char *old, int to, const char *new, unsigned flags) {
  char source[PATH_MAX], target[PATH_MAX];
  bool is_known = resolve(from, old, KEEP_LINKS, source) && resolve(to, new, KEEP_LINKS, target);
  if (is_known && !announce("rename", source, target)) return -1;
  int result = flags ? REAL(renameat2)(from, old, to, new, flags) : REAL(renameat)(from, old, to, new);
  bool is_refused = result && errno == EXDEV;
  return is_refused && is_known && !flags ? move_by_copying(source, target) : result;
}

int renameat(int from, const char *old, int to, const char *new) { return renameat2(from, old, to, new, 0); }
int rename(const char *old, const char *new) { return renameat2(AT_FDCWD, old, AT_FDCWD, new, 0); }
