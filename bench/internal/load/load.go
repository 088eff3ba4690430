// Package load is the benchmark's clients. Unlike wrk and h2load, they keep their connections
// from one round to the next, so that a short round holds no handshake, and they compare
// every reply with the right one.
package load

import (
	"bufio"
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"
)

// patience is how long a reply may take before the run is void.
const patience = time.Minute

// ErrWrongBody is a reply with status 200 and another body than the target's.
var ErrWrongBody = errors.New("a reply had the wrong body")

// StatusError is the status of a reply that did not have 200.
type StatusError string

func (e StatusError) Error() string { return "a reply had status " + string(e) }

// Target is what to ask for, and what must come back.
type Target struct {
	Address string
	// Through is a forward proxy, if Address is reached by CONNECT.
	Through string
	// TLS is nil for plaintext.
	TLS *tls.Config
	// Path returns the path of the next request. Connections call it concurrently.
	Path func() string
	// Authorization, unless it is nil, does the same for that header.
	Authorization func() string
	Reply         []byte
}

// Always returns a Path or an Authorization that never changes.
func Always(value string) func() string { return func() string { return value } }

// Conn is a connection that sends the next request as soon as it has a reply.
type Conn interface {
	// Saturate makes at least one request, and starts none after the deadline.
	// It returns once all are answered.
	Saturate(deadline time.Time) (replies int, err error)
	Close()
}

// Dial opens a connection of one protocol.
type Dial func(Target) (Conn, error)

// Group is connections that work at the same time.
type Group []Conn

// Open makes n connections, one after another, and a request on each.
func Open(dial Dial, target Target, n int) (Group, error) {
	var group Group
	for i := range n {
		conn, err := dial(target)
		if err == nil {
			group = append(group, conn)
			_, err = conn.Saturate(time.Now())
		}
		if err != nil {
			group.Close()
			return nil, fmt.Errorf("connection %d of %d: %w", i+1, n, err)
		}
	}
	return group, nil
}

// Saturate keeps every connection busy for a while.
func (g Group) Saturate(duration time.Duration) (replies int, err error) {
	deadline := time.Now().Add(duration)
	return together(len(g), func(i int) (int, error) { return g[i].Saturate(deadline) })
}

// Close closes every connection.
func (g Group) Close() {
	for _, conn := range g {
		conn.Close()
	}
}

// together runs n jobs at once, and returns the sum of their counts and one of their errors.
func together(n int, job func(i int) (int, error)) (sum int, err error) {
	var running sync.WaitGroup
	counts, errs := make([]int, n), make([]error, n)
	for i := range n {
		running.Go(func() { counts[i], errs[i] = job(i) })
	}
	running.Wait()
	for _, count := range counts {
		sum += count
	}
	return sum, cmp.Or(errs...)
}

func (t Target) connect(protocol string) (net.Conn, error) {
	conn, err := net.DialTimeout("tcp", cmp.Or(t.Through, t.Address), patience)
	if err != nil {
		return nil, err
	}
	// Tens of thousands of sockets in TIME_WAIT would use up the machine's ports.
	_ = conn.(*net.TCPConn).SetLinger(0)
	_ = conn.SetDeadline(time.Now().Add(patience))
	ready, err := t.negotiate(conn, protocol)
	if err != nil {
		_ = conn.Close()
	}
	return ready, err
}

func (t Target) negotiate(conn net.Conn, protocol string) (net.Conn, error) {
	if t.Through != "" {
		if _, err := fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n\r\n", t.Address); err != nil {
			return nil, err
		}
		resp, err := http.ReadResponse(bufio.NewReader(conn), &http.Request{Method: http.MethodConnect})
		if err != nil {
			return nil, err
		}
		if resp.StatusCode != http.StatusOK {
			return nil, fmt.Errorf("CONNECT got %s", resp.Status)
		}
	}
	if t.TLS == nil {
		return conn, nil
	}
	config := t.TLS.Clone()
	config.NextProtos = []string{protocol}
	config.VerifyConnection = requireCipher
	secured := tls.Client(conn, config)
	return secured, secured.Handshake()
}

// requireCipher keeps the comparison fair, since each server would pick its favourite.
func requireCipher(state tls.ConnectionState) error {
	if state.CipherSuite != tls.TLS_AES_128_GCM_SHA256 {
		return fmt.Errorf("the server chose %s, not TLS_AES_128_GCM_SHA256", tls.CipherSuiteName(state.CipherSuite))
	}
	return nil
}
