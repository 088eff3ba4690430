package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strconv"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/devca"
)

// soakChange is a rotation or a push. begin has to be safe whoever is down, and finish waits to see the effect.
type soakChange struct {
	name  string
	begin func() (finish func())
}

func (s *soak) changes() []soakChange {
	changes := []soakChange{
		{"rotate the token in a file", func() func() { return s.rotateToken(soakHTTP1, soakHTTP1) }},
		{"rotate the token server's client secret", func() func() { return s.rotateToken(soakClientOf(soakGRPC), soakGRPC) }},
		{"rotate the control plane's token", s.rotatePlaneToken},
		{"rotate every certificate", s.rotateLeaves},
		{"rotate the CA", s.rotateCA},
		{"rotate the JWT signing key", s.rotateSigningKey},
		{"push good configuration", s.pushGood},
		{"push bad configuration", s.pushBad},
	}
	// A new client secret renews the token. In the rounds between, the gateway has to renew it for its age.
	if s.round%4 == 0 {
		changes = append(changes, soakChange{"rotate the gateway's client secret", func() func() { return s.rotateToken(soakClientOf(soakHTTP2), soakHTTP2) }})
	}
	return changes
}

func (s *soak) rotateToken(audience, seenAt string) func() {
	token := s.writeToken(audience)
	return func() { s.awaitToken(seenAt, token.generation) }
}

func (s *soak) awaitToken(upstream string, generation int) {
	s.await("the new token is seen at "+upstream, func() bool { return s.sightings.at(upstream).token == generation })
}

func (s *soak) rotatePlaneToken() func() {
	token := s.writeToken(soakControlPlane)
	s.plane.Token = token.String()
	s.writePlane()
	return func() { s.awaitPlaneEvent(soakTokenEvent(token.generation)) }
}

func (s *soak) awaitPlaneEvent(event string) {
	s.await("the control plane reports "+event, func() bool { return s.plane.events.count(event) > 0 })
}

func (s *soak) rotateLeaves() func() {
	generation := s.writeLeaves()
	return func() {
		for _, upstream := range soakUpstreams {
			s.await("the gateway's new certificate is seen at "+upstream, func() bool { return s.sightings.at(upstream).certificate == generation })
		}
		s.awaitBoth("serves its new certificate", func(p soakProxy) bool {
			served, _ := s.handshake(p, s.credentials.ca)
			return served == generation
		})
	}
}

// rotateCA trusts both, moves every certificate over, and then trusts only the new one.
func (s *soak) rotateCA() func() {
	old, next := s.credentials.ca, s.newCA()
	s.write("ca.pem", string(old.PEM())+string(next.PEM()))
	return func() {
		s.awaitBoth("trusts the new CA", func(p soakProxy) bool { return s.trusts(p, next) })
		s.awaitProgress(2)
		s.credentials.ca = next
		s.rotateLeaves()()
		s.awaitProgress(2)
		s.write("ca.pem", string(next.PEM()))
		s.awaitBoth("refuses the old CA", func(p soakProxy) bool { return !s.trusts(p, old) && s.trusts(p, next) })
	}
}

// rotateSigningKey publishes both, moves every JWT over, and then publishes only the new one.
func (s *soak) rotateSigningKey() func() {
	old, next := s.credentials.signingKey, s.newSigningKey()
	s.publishKeys(old, next)
	return func() {
		withOld, withNext := *s.credentials.bearer.Load(), s.sign(next, 0)
		s.awaitBoth("accepts the new key", func(p soakProxy) bool { return s.probe(p, withNext).status == http.StatusOK })
		s.credentials.signingKey = next
		s.awaitToken(soakEcho, s.writeJWTs())
		s.awaitProgress(2)
		s.publishKeys(next)
		s.awaitBoth("refuses the old key", func(p soakProxy) bool { return s.probe(p, withOld).status == http.StatusUnauthorized })
	}
}

var soakPushedTypes = []string{cdsType, ldsType, rdsType}

func (s *soak) pushGood() func() {
	s.plane.generation++
	version := s.publish(s.goodResources())
	return func() {
		for _, typeURL := range soakPushedTypes {
			s.awaitPlaneEvent(soakAnswerEvent(typeURL, version, true))
		}
		s.await("the new listener, routes and clusters serve", func() bool {
			return s.servesLastGood() && s.gateway.dump().resources[cdsType][fmt.Sprint("passing-", s.plane.generation)] != nil
		})
	}
}

func (s *soak) pushBad() func() {
	before, version := s.gateway.dump(), s.publish(s.badResources())
	return func() {
		for _, typeURL := range soakPushedTypes {
			s.awaitPlaneEvent(soakAnswerEvent(typeURL, version, false))
		}
		after := s.gateway.dump()
		for _, typeURL := range soakPushedTypes {
			if was := before.resources[typeURL]; len(was) == 0 || !maps.EqualFunc(was, after.resources[typeURL], proto.Equal) {
				s.violate("a rejected push changed %s", typeURL)
			}
		}
		if !s.servesLastGood() {
			s.violate("after a rejected push, the last good listener and routes do not serve")
		}
	}
}

func (s *soak) servesLastGood() bool {
	got := s.probe(s.gateway, *s.credentials.bearer.Load())
	return got.body == strconv.Itoa(s.plane.generation) && got.header.Get("Server") == soakServerName(s.plane.generation)
}

func (s *soak) awaitBoth(what string, holds func(soakProxy) bool) {
	s.t.Helper()
	for _, p := range []soakProxy{s.gateway, s.terminator} {
		s.await("the "+p.process.name+" "+what, func() bool {
			// Each try is a handshake, which is too dear to repeat at the rate of eventually.
			defer time.Sleep(soakPause)
			return holds(p)
		})
	}
}

// probe uses a new connection.
func (s *soak) probe(p soakProxy, bearer string) reply {
	ctx, cancel := context.WithCancel(s.t.Context())
	defer cancel()
	return s.newClient(ctx, p, h2).get("/version", "Authorization", bearer)
}

func (s *soak) trusts(p soakProxy, ca *devca.CA) bool {
	_, admitted := s.handshake(p, ca)
	return admitted
}

// handshake presents a certificate from a CA, and returns the generation of the proxy's own.
func (s *soak) handshake(p soakProxy, ca *devca.CA) (served int, admitted bool) {
	config, leaf := s.folder.tlsConfig("client", "h2"), s.newLeaf(ca, "client", 0)
	config.ServerName = p.process.name
	// Otherwise it would be withheld from a proxy that does not name its CA.
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &leaf.TLS, nil }
	conn := must(tls.Dial("tcp4", p.address("in"), config))(s.t)
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	// In TLS 1.3 a client learns of a refusal only when it reads.
	_, _ = io.WriteString(conn, http2.ClientPreface)
	framer := http2.NewFramer(conn, conn)
	_ = framer.WriteSettings()
	_, err := framer.ReadFrame()
	return soakLeafGeneration(new(conn.ConnectionState())), err == nil
}
