//go:build !unix

package main

import "os"

func notifyReopen(chan<- os.Signal) {}
