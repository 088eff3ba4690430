package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/sendling/sendling/internal/devca"
)

// soakFolder holds all state, so that a peer finds it again after a restart.
type soakFolder string

func (f soakFolder) path(name string) string { return filepath.Join(string(f), name) }

// read is for files that exist: each is written before its reader starts, and replaced by a rename.
func (f soakFolder) read(name string) string {
	content, err := os.ReadFile(f.path(name))
	if err != nil {
		panic(err)
	}
	return string(content)
}

func (s *soak) write(name, content string) { swapFile(s.t, s.folder.path(name), content) }

// tlsConfig has the holder's present certificate and the present bundle, for either side of mutual TLS.
func (f soakFolder) tlsConfig(holder string, protocols ...string) *tls.Config {
	pair := []byte(f.read(holder + ".pem"))
	certificate, err := tls.X509KeyPair(pair, pair)
	if err != nil {
		panic(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(f.read("ca.pem")))
	return &tls.Config{
		Certificates: []tls.Certificate{certificate}, NextProtos: protocols,
		RootCAs: roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
	}
}

// soakToken says whom it is for and how new it is, so that whoever gets it can judge it.
type soakToken struct {
	audience   string
	generation int
	// expiry is in Unix milliseconds, or 0.
	expiry int64
}

func (k soakToken) String() string {
	return fmt.Sprintf("%s%s.%d.%d", secretMark, k.audience, k.generation, k.expiry)
}

func parseSoakToken(text, audience string) (k soakToken, ok bool) {
	k.audience = audience
	_, err := fmt.Sscanf(text, secretMark+audience+".%d.%d", &k.generation, &k.expiry)
	return k, err == nil && k.String() == text
}

// soakSecretMarks start a token, a key, a JWT, and Basic credentials of the identity provider's clients.
var soakSecretMarks = func() []string {
	inBase64 := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text[:len(text)/3*3])) }
	const key = "-----BEGIN PRIVATE"
	return []string{
		secretMark, inBase64(secretMark), key, inBase64(key), inBase64(`{"alg"`),
		inBase64(soakHTTP2 + ":" + secretMark), inBase64(soakGRPC + ":" + secretMark),
	}
}()

func holdsSoakSecret(text string) bool {
	return slices.ContainsFunc(soakSecretMarks, func(mark string) bool { return strings.Contains(text, mark) })
}

// soakCredentials is what the test's goroutine needs to make the next of each.
type soakCredentials struct {
	// generation numbers every new credential.
	generation int
	ca         *devca.CA
	signingKey jose.JSONWebKey
	// bearer is what the load presents.
	bearer atomic.Pointer[string]
}

func (s *soak) nextGeneration() int {
	s.credentials.generation++
	return s.credentials.generation
}

func (s *soak) createCredentials() {
	c := &s.credentials
	c.ca, c.signingKey = s.newCA(), s.newSigningKey()
	s.write("ca.pem", string(c.ca.PEM()))
	s.writeLeaves()
	s.publishKeys(c.signingKey)
	s.writeJWTs()
	for _, audience := range []string{soakHTTP1, soakClientOf(soakHTTP2), soakClientOf(soakGRPC)} {
		s.writeToken(audience)
	}
	s.plane.Token = s.writeToken(soakControlPlane).String()
}

// soakClientOf is the audience of the client secret with which an upstream's OAuth2 tokens are fetched.
func soakClientOf(upstream string) string { return "client-of-" + upstream }

func (s *soak) writeToken(audience string) soakToken {
	token := soakToken{audience: audience, generation: s.nextGeneration()}
	s.write(audience+".token", token.String()+"\n")
	return token
}

func (s *soak) newCA() *devca.CA { return newCA(s.t, fmt.Sprint("CA ", s.nextGeneration())) }

func soakIdentity(holder string) string { return "spiffe://soak.test/" + holder }

// newLeaf puts the generation in the common name.
func (s *soak) newLeaf(ca *devca.CA, holder string, generation int) *devca.Leaf {
	return must(ca.Issue(devca.Subject{CommonName: strconv.Itoa(generation), DNSNames: []string{holder}, URIs: []string{soakIdentity(holder)}}))(s.t)
}

func soakLeafGeneration(state *tls.ConnectionState) int {
	generation, _ := strconv.Atoi(state.PeerCertificates[0].Subject.CommonName)
	return generation
}

func (s *soak) writeLeaves() (generation int) {
	generation = s.nextGeneration()
	for _, holder := range []string{"client", "gateway", "terminator", soakControlPlane, soakHTTP1, soakHTTP2, soakGRPC} {
		leaf := s.newLeaf(s.credentials.ca, holder, generation)
		s.write(holder+".pem", string(leaf.CertPEM)+string(leaf.KeyPEM))
	}
	return generation
}

func (s *soak) newSigningKey() jose.JSONWebKey { return newKey(s.t, strconv.Itoa(s.nextGeneration())) }

func (s *soak) publishKeys(keys ...jose.JSONWebKey) {
	var set jose.JSONWebKeySet
	for _, key := range keys {
		set.Keys = append(set.Keys, key.Public())
	}
	s.write("keys.json", string(must(json.Marshal(set))(s.t)))
}

// sign returns an Authorization value, whose subject is the generation.
func (s *soak) sign(key jose.JSONWebKey, generation int) string {
	return (&issuer{t: s.t, name: "idp"}).bearer(key, strconv.Itoa(generation), *soakDuration+time.Hour)
}

// writeJWTs gives new ones to the load, and to the gateway for its tunnels.
func (s *soak) writeJWTs() (generation int) {
	generation = s.nextGeneration()
	s.credentials.bearer.Store(new(s.sign(s.credentials.signingKey, generation)))
	s.write("tunnel.token", strings.TrimPrefix(s.sign(s.credentials.signingKey, generation), "Bearer "))
	return generation
}
