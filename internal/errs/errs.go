// Package errs holds the sentinel errors that several packages export, so that
// errors.Is gives one answer whichever package's name the caller uses.
package errs

import "errors"

// Each is documented where it is exported.
var (
	ErrNoMemory = errors.New("out of memory")
	ErrInvalid  = errors.New("invalid request")
	ErrClosed   = errors.New("already closed")
	ErrFreed    = errors.New("already freed")
	ErrLeaked   = errors.New("memory still in use")
)
