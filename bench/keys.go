package main

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"

	"github.com/sendling/sendling/internal/devca"
)

// keys is what the clients need of the certificates and keys in the working folder.
type keys struct {
	client *tls.Config
	issuer *rsa.PrivateKey
}

func writeKeys(dir string) (*keys, error) {
	ca, err := devca.New("bench CA")
	if err != nil {
		return nil, err
	}
	leaf, errLeaf := ca.Issue(devca.Subject{
		CommonName: "localhost", DNSNames: []string{"localhost"}, IPs: []net.IP{net.IPv4(127, 0, 0, 1)}, URIs: []string{"spiffe://bench.test/proxy"},
	})
	issuer, errIssuer := rsa.GenerateKey(rand.Reader, 2048)
	if err := errors.Join(errLeaf, errIssuer); err != nil {
		return nil, err
	}
	caKey, errCA := ca.KeyPEM()
	public, errPublic := x509.MarshalPKIXPublicKey(&issuer.PublicKey)
	keySet, errSet := json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: &issuer.PublicKey, Algorithm: "RS256"}}})
	err = errors.Join(errCA, errPublic, errSet)
	for name, content := range map[string][]byte{
		"ca.pem": ca.PEM(), "ca.key": caKey, "server.pem": slices.Concat(leaf.CertPEM, leaf.KeyPEM),
		"issuer.pem": pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public}), "issuer.json": keySet,
	} {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	return &keys{client: &tls.Config{RootCAs: ca.Pool(), ServerName: "127.0.0.1", MinVersion: tls.VersionTLS13}, issuer: issuer}, err
}

// bearerTokens returns n different values for an Authorization header.
func (k *keys) bearerTokens(n int) ([]string, error) {
	tokens := make([]string, n)
	for i := range tokens {
		token, err := jwt.NewWithClaims(jwt.SigningMethodRS256, jwt.MapClaims{
			"iss": "https://issuer.test", "aud": "bench", "sub": "user-" + strconv.Itoa(i), "exp": time.Now().Add(24 * time.Hour).Unix(),
		}).SignedString(k.issuer)
		if err != nil {
			return nil, err
		}
		tokens[i] = "Bearer " + token
	}
	return tokens, nil
}
