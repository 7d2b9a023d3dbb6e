// Package errs holds the sentinel errors that several packages export, so that
// errors.Is gives one answer whichever package's name the caller uses.
package errs

import "errors"

// Each is documented where it is exported.
var (
	NoMemory = errors.New("out of memory")
	Invalid  = errors.New("invalid request")
	Closed   = errors.New("already closed")
	Freed    = errors.New("already freed")
	Leaked   = errors.New("memory still in use")
)
