package connection

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"net/http"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/source"
)

// Sockets lets connections that would dial alike use the same sockets. Its zero value is ready.
type Sockets struct {
	mu sync.Mutex
	// latest holds the generations that take new requests.
	latest map[dialing]*generation
}

// dialing is the digest of all that decides how a socket is opened.
type dialing [sha256.Size]byte

// generation is the sockets that were opened with one CA and one certificate.
type generation struct {
	dialing   dialing
	transport *http.Transport
	// hangUp closes every socket, which the transport does only for those that it knows to be idle.
	hangUp context.CancelFunc
	// users counts the requests under way, and the connections that it is current for.
	users int
}

// acquire returns the generation for the current CA and certificate, which must be released.
func (c *Connection) acquire() (*generation, error) {
	m, err := c.latestMaterial()
	if err != nil {
		return nil, err
	}
	c.sockets.mu.Lock()
	defer c.sockets.mu.Unlock()
	if c.closed {
		return nil, net.ErrClosed
	}
	if c.current == nil || c.material != m || c.sockets.latest[c.current.dialing] != c.current {
		next, err := c.generationFor(m)
		if err != nil {
			return nil, err
		}
		next.users++
		c.replace(next)
		c.material = m
	}
	c.current.users++
	return c.current, nil
}

// generationFor, like all that follows, needs the mutex.
func (c *Connection) generationFor(m material) (*generation, error) {
	identity := fmt.Appendf(nil, "%q %v %d", c.settings.ServerName, c.settings.Timeout, c.settings.PacketMark)
	for _, value := range []*source.Value{m.ca, m.certificate} {
		if value != nil {
			encoded, err := proto.Marshal(value.Secret(""))
			if err != nil {
				return nil, err
			}
			identity = append(identity, encoded...)
		}
	}
	key := sha256.Sum256(identity)
	if g := c.sockets.latest[key]; g != nil {
		return g, nil
	}
	g, err := c.newGeneration(m)
	if err != nil {
		return nil, err
	}
	if c.sockets.latest == nil {
		c.sockets.latest = make(map[dialing]*generation)
	}
	g.dialing, c.sockets.latest[key] = key, g
	return g, nil
}

// replace takes nil too.
func (c *Connection) replace(next *generation) {
	if c.current != nil {
		c.sockets.release(c.current)
	}
	c.current = next
}

func (s *Sockets) release(g *generation) {
	if g.users--; g.users == 0 {
		s.retire(g)
		g.hangUp()
	}
}

// retire makes the next request dial anew.
func (s *Sockets) retire(g *generation) {
	if s.latest[g.dialing] == g {
		delete(s.latest, g.dialing)
	}
}
