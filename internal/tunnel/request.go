package tunnel

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/message"
)

// Key says which tunnels may share a connection. It must cover all that [Request.Dial] depends on.
type Key struct {
	// Identity is our own, and Generation tells apart its certificates or their roots.
	Identity   string
	Generation uint64
	// Peers are the identities that we accept, from [JoinPeers].
	Peers string
	// NextHop is the address that is dialled.
	NextHop string
}

// JoinPeers makes a set of identities comparable, whatever their order.
func JoinPeers(identities ...string) string {
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(identities))), "\x00")
}

// Request asks for a tunnel.
type Request struct {
	Key Key
	// Dial returns a connection for Key that is ready for HTTP/2, with its peer verified.
	// It runs on the pool's goroutine and context, since other requests wait for it too, and
	// so may outlast Open.
	Dial func(ctx context.Context) (net.Conn, error)
	// Authority is the target, as host:port.
	Authority string
	// Header has lower-case names. Mark a secret as a [message.Credential].
	Header message.Header
}

func (r *Request) check() error {
	if !isTarget(r.Authority) {
		return errors.New("the tunnel's target must have the form host:port")
	}
	for _, f := range r.Header.Fields() {
		if !httpguts.ValidHeaderFieldName(f.Name) || f.Name != strings.ToLower(f.Name) {
			return fmt.Errorf("%q is not a header's name in lower case", f.Name)
		}
		if !httpguts.ValidHeaderFieldValue(f.Value) {
			return fmt.Errorf("the value of the header %s has a control character, such as a line break", f.Name)
		}
	}
	return nil
}

func isTarget(authority string) bool {
	host, port, err := net.SplitHostPort(authority)
	if err != nil || host == "" || !httpguts.ValidHostHeader(authority) {
		return false
	}
	_, err = strconv.ParseUint(port, 10, 16)
	return err == nil
}
