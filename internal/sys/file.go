package sys

import (
	"errors"
	"os"
	"runtime"
)

// ErrTruncated means that a mapped page no longer has a file behind it.
var ErrTruncated = errors.New("the file was truncated or cannot be read")

// withFD lends f's descriptor, which File.Fd would switch to blocking mode.
func withFD(f *os.File, use func(fd uintptr) error) error {
	conn, err := f.SyscallConn()
	if err != nil {
		return err
	}
	var inner error
	if err := conn.Control(func(fd uintptr) { inner = use(fd) }); err != nil {
		return err
	}
	return inner
}

// readPages faults in each page of a mapped file.
func readPages(b []byte) error {
	var sum byte
	defer func() { runtime.KeepAlive(sum) }()
	if faults(func() {
		for i, page := 0, PageSize(); i < len(b); i += page {
			sum += b[i]
		}
	}) {
		return ErrTruncated
	}
	return nil
}
