package sys

import (
	"fmt"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func threadID() int      { return unix.Gettid() }
func onMainThread() bool { return unix.Gettid() == unix.Getpid() }

// awaitExit waits for the runtime to end a thread whose goroutine has returned.
// The bound, half a second, covers a tracer that keeps dead threads around.
func awaitExit(id int) {
	for i := 0; i < 1000 && unix.Tgkill(unix.Getpid(), id, 0) == nil; i++ {
		time.Sleep(time.Duration(20+i) * time.Microsecond)
	}
}

// affinity returns the CPUs of a thread, 0 being the caller's.
func affinity(thread int) ([]int, error) {
	mask := make([]uint64, 1<<16/64)
	n, _, errno := unix.RawSyscall(unix.SYS_SCHED_GETAFFINITY, uintptr(thread), uintptr(8*len(mask)), uintptr(unsafe.Pointer(&mask[0])))
	var cpus []int
	for cpu := 0; errno == 0 && cpu < 8*int(n); cpu++ {
		if mask[cpu/64]>>(cpu%64)&1 != 0 {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, policyError("sched_getaffinity", errno)
}

// Affinity returns the online CPUs that the process may run on.
func Affinity() ([]int, error) { return affinity(unix.Getpid()) }

// SetAffinity confines the calling thread, which must be locked, to exactly the
// given ascending CPUs. They must lie within the process's own affinity.
func SetAffinity(cpus []int) error {
	limit, err := Affinity()
	if err != nil {
		return err
	}
	for _, cpu := range cpus {
		if _, ok := slices.BinarySearch(limit, cpu); !ok {
			return fmt.Errorf("CPU %d is outside the process's affinity", cpu)
		}
	}
	mask := bitmask(cpus)
	_, _, errno := unix.Syscall(unix.SYS_SCHED_SETAFFINITY, 0, uintptr(8*len(mask)), uintptr(unsafe.Pointer(&mask[0])))
	if errno != 0 {
		return policyError("sched_setaffinity", errno)
	}
	// The kernel intersects the mask with the cpuset without saying so.
	got, err := affinity(0)
	if err == nil && !slices.Equal(got, cpus) {
		err = fmt.Errorf("the kernel granted CPUs %v of %v", got, cpus)
	}
	return err
}
