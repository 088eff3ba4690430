package tasks

import "github.com/sendling/sendling/internal/panics"

// Aside calls work on a stack of its own, and waits for it. A dial or a handshake would
// otherwise leave a connection's goroutine with a large stack for as long as it idles.
// A panic is passed on to the caller.
func Aside(work func()) {
	outcome := make(chan error, 1)
	go func() {
		defer close(outcome)
		outcome <- panics.Catch(work)
	}()
	if fault := <-outcome; fault != nil {
		panic(fault)
	}
}
