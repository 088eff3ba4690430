package tasks

import (
	"fmt"
	"runtime/debug"
)

// Aside calls work on a stack of its own, and waits for it. A dial or a handshake would
// otherwise leave a connection's goroutine with a large stack for as long as it idles.
// A panic is passed on to the caller.
func Aside(work func()) {
	failure := make(chan string, 1)
	go func() {
		defer close(failure)
		defer func() {
			if recovered := recover(); recovered != nil {
				failure <- fmt.Sprintf("%v\n%s", recovered, debug.Stack())
			}
		}()
		work()
	}()
	if text, panicked := <-failure; panicked {
		panic(text)
	}
}
